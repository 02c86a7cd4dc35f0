"""Turn torchfix on and off, and notice when the program imports a framework.

Runs on the thread that imports a framework, or that calls `enable` or `disable`.

With the start-up hook, this runs in every Python process of an environment, and most never import
torch. So it loads nothing more until one does. wrapt has import hooks like our `Watcher`, but
importing wrapt takes up to 110 ms.
"""

import os
import sys
from _thread import RLock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Container, Optional, Set


class Watcher:
    """An entry for `sys.meta_path`. It finds nothing itself: it wraps what the others find."""

    def __init__(self, names: "Container[str]", callback: "Callable[[ModuleType], None]") -> None:
        self._names, self._callback = names, callback
        self._asking: "Set[str]" = set()

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "Optional[ModuleSpec]":
        # Other hooks (wrapt's, pytest's) ask the whole chain too, and so come back here.
        if name not in self._names or name in self._asking:
            return None
        from importlib.util import find_spec

        self._asking.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._asking.discard(name)
        # For a reload, find_spec returns the module's own spec, whose loader must stay as it is.
        if spec is None or name in sys.modules or not hasattr(spec.loader, "exec_module"):
            return None
        spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[arg-type,assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Loader", callback: "Callable[[ModuleType], None]") -> None:
        self._loader, self._callback = loader, callback

    if not TYPE_CHECKING:  # The type checker would then let this have any attribute.

        def __getattr__(self, name):
            return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


VERSION = "0.3.0"  # This is here because Meta's linter can overwrite the package's `__init__`.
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
    return f"{_PACKAGE}._caller.stopping" in sys.modules


def release_all() -> None:
    if has_run_loader():
        from .._caller import stopping

        stopping.release_all()


def release(thing: object) -> None:
    from .. import _adapters

    loader = _adapters.loader_or_iterator(thing)
    if loader is None:
        kind = type(thing).__name__
        raise TypeError(f"torchfix.release() takes a DataLoader or its iterator, not {kind}")
    if has_run_loader():
        from .._caller import stopping

        stopping.release(loader)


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
