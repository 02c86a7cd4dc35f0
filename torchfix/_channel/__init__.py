"""The socket between the main process and one worker. Both ends run this code."""
