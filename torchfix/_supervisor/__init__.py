"""Our own thread in the main process, the *supervisor*, of which each iterator has one."""
