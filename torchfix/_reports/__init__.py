"""Runs on the caller or the supervisor. `death`, `stall` and `stacks` touch no process."""
