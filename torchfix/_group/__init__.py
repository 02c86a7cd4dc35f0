"""What the threads of the main process share: each iterator's state, and the record of signals."""
