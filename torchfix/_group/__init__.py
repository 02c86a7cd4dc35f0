"""Runs on every thread of the main process: the state that they share for one iterator."""
