"""Runs on the thread from which the program calls a loader, and `pin` on the pin thread."""
