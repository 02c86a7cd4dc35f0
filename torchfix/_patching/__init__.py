"""Runs on the thread that imports a framework, or that calls `enable` or `disable`.

This may run in every Python process of an environment. So it loads nothing more than the import
watcher until a framework has been imported.
"""

import os
import sys
from _thread import RLock

from .imports import Watcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

VERSION = "0.2.0"  # This is here because Meta's linter can overwrite the package's `__init__`.
FRAMEWORKS = {
    "torch.utils.data.dataloader": "torch",
    "torchdata.stateful_dataloader.stateful_dataloader": "torchdata",
    "mxnet.gluon.data.dataloader": "mxnet",
}
# These have workers of their own making, and are only listed as left stock.
_UNPATCHED = ("torchdata.nodes", "torchdata.dataloader2")
_WATCHED = (*FRAMEWORKS, *_UNPATCHED, "torch._dynamo")
_PACKAGE = __name__.partition(".")[0]

enabled = False
_lock = RLock()


def enable() -> None:
    global enabled
    if any(name.startswith("TORCHFIX_") for name in os.environ):
        from .._base.settings import Settings

        if not Settings().fixes:
            return
    with _lock:
        enabled = True
        if _watcher not in sys.meta_path:
            sys.meta_path.insert(0, _watcher)
    for name in _WATCHED:
        if name in sys.modules:
            __import__(name)  # This only waits, in case another thread is halfway through it.
            _on_import(sys.modules[name])


def disable() -> None:
    global enabled
    with _lock:
        enabled = False
        if _watcher in sys.meta_path:
            sys.meta_path.remove(_watcher)
        if f"{__name__}.gate" in sys.modules:
            from . import gate

            gate.detach_all()


def has_run_loader() -> bool:
    return f"{_PACKAGE}._caller.registry" in sys.modules


def release_all() -> None:
    if has_run_loader():
        from .._caller import registry

        registry.release_all()


def release(thing: object) -> None:
    from .. import _adapters

    loader = _adapters.loader_or_iterator(thing)
    if loader is None:
        kind = type(thing).__name__
        raise TypeError(f"torchfix.release() takes a DataLoader or its iterator, not {kind}")
    if has_run_loader():
        from .._caller import registry

        registry.release(loader)


def _on_import(module: "ModuleType") -> None:
    from . import gate

    if module.__name__ in _UNPATCHED:
        return gate.note_stock(module.__name__, "it runs threads and processes of its own")
    if module.__name__ not in FRAMEWORKS:
        return gate.hide_from_dynamo()
    with _lock:
        if enabled:
            gate.attach(FRAMEWORKS[module.__name__], module)


_watcher = Watcher(_WATCHED, _on_import)
