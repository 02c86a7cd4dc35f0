"""Runs anywhere. It knows the standard library and the system, and no framework."""
