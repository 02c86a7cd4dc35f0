"""Call back when the program imports a module, without importing it ourselves.

wrapt has such hooks, but importing wrapt costs far more than a process without torch should pay.
"""

import sys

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
