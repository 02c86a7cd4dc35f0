"""Runs in both the main process and a worker: all that the two have to agree on."""
