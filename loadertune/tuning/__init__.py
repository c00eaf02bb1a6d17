"""One tuning from start to end: joins the processes, the search and the diagnosis."""
