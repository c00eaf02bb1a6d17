import multiprocessing

# Import torch once, not in every worker.
multiprocessing.set_forkserver_preload(["__main__", "torch"])
