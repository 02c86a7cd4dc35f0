"""The operating system, the standard library and our settings. It knows no framework."""
