"""Tell a signal that a worker sends to itself from one that is sent to the whole job.

A dataset's watchdog calls `_thread.interrupt_main` or `os.kill`, and expects the handler that the
worker has inherited. Python does not tell a handler who sent its signal, so in a worker those
functions are wrapped.
"""

import _thread
import os
import signal
import sys
from functools import wraps
from types import ModuleType
from typing import Any, Callable, Dict, List, Tuple

_SENDERS = {
    name: getattr(module, name)
    for module, name in (
        (_thread, "interrupt_main"),
        (os, "kill"),
        (signal, "pthread_kill"),
        (signal, "raise_signal"),
    )
    if hasattr(module, name)
}
_globals_of = vars(ModuleType)["__dict__"].__get__  # `vars` would load a lazy module
Binding = Tuple[Dict[str, Any], str]  # a module's globals, and a name in them


def find() -> List[Binding]:
    """Where modules have those functions, also by `from _thread import interrupt_main`.

    For a forked worker the main process does this, as it would copy a page for each module there.
    """
    found = []
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = _globals_of(module)
            for name in _SENDERS:
                if name in names and names[name] is _SENDERS[name]:
                    found.append((names, name))
    return found


def watch(bindings: List[Binding], announce: Callable[[int], None]) -> None:
    """Have those functions call `announce` before they signal this process."""

    def announcing(name: str) -> Callable[..., Any]:
        send = _SENDERS[name]

        @wraps(send)
        def wrapper(*args: Any) -> Any:
            if name != "kill" or args[:1] == (os.getpid(),):
                announce(args[-1] if args else signal.SIGINT)
            return send(*args)

        return wrapper

    wrappers = {name: announcing(name) for name in _SENDERS}
    for names, name in bindings:
        names[name] = wrappers[name]
