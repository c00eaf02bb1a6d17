"""Turns a result into a report for the terminal, an HTML page or Markdown, and saves and loads its file."""
