"""The program's side of a loader: `iter()`, `next()`, and leaving the loop.

The *caller* is the thread from which the program makes those calls, usually the main thread.
"""
