"""Runs on the caller or the supervisor. Only `gather`, `locks` and `events` touch a process."""
