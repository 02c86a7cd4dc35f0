"""Runs on the caller or the supervisor. Only `gather` and `events` touch a live process."""
