"""One tuning from start to end. It joins the processes, the search and the checks, and decides the answer."""
