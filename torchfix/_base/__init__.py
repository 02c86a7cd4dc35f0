"""Signals, processes, settings and the version table. Nothing here knows of torch."""
