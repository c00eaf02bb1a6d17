"""One tuning from start to end: joins the runner, the search and the diagnosis."""
