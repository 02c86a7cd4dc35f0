"""Runs on our own thread in the main process, of which each iterator has one."""
