"""What we add to a worker process, around the framework's own loop."""
