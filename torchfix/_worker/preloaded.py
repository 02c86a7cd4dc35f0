"""The workers' fork server imports this after the program's modules, and before its first fork."""

from . import handlers

handlers.hand_down()
