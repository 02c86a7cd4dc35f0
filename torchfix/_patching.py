"""Apply and undo every patch, keep the originals, and record why one is off.

Patching has two steps. When a framework is imported, one constructor gets a small gate. The first
loader with workers that passes the gate loads the fixes, and wrapt, and applies the other patches.
So `import torch` and `num_workers=0` pay for almost nothing.
"""

import os
import sys
from _thread import RLock

from ._imports import Watcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable, Dict, Optional, Tuple, Type

    from ._adapters.layout import Layout

FRAMEWORKS = {
    "torch.utils.data.dataloader": "torch",
    "torchdata.stateful_dataloader.stateful_dataloader": "torchdata",
    "mxnet.gluon.data.dataloader": "mxnet",
}


class Target:
    """One framework that the program has imported."""

    def __init__(self, module: "ModuleType") -> None:
        self.module = module
        self.name = FRAMEWORKS[module.__name__]
        self.version = str(getattr(sys.modules[self.name], "__version__", "unknown"))
        self.layout: "Optional[Type[Layout]]" = None
        self.problem: "Optional[str]" = None
        self.fixes: "Any" = None  # the module `_fixes.iterators`, once it is loaded

    def give_up(self, problem: str) -> None:
        from ._base import settings

        self.problem = problem
        settings.warn_once(f"{self.name} {self.version} keeps its stock DataLoader: {problem}")


enabled = False
targets: "Dict[str, Target]" = {}
_patches: "Dict[Tuple[Any, str], Tuple[Any, Any]]" = {}  # (owner, name): (original, ours)
_lock = RLock()


def enable() -> None:
    global enabled
    if any(name.startswith("TORCHFIX_") for name in os.environ):
        from ._base import settings

        if not settings.read().fixes:
            return
    with _lock:
        enabled = True
        if _watcher not in sys.meta_path:
            sys.meta_path.insert(0, _watcher)
    for name in FRAMEWORKS:
        if name in sys.modules:
            __import__(name)  # only waits, in case another thread is halfway through it
            _imported(sys.modules[name])


def disable() -> None:
    global enabled
    with _lock:
        enabled = False
        if _watcher in sys.meta_path:
            sys.meta_path.remove(_watcher)
        for (owner, name), (original, ours) in _patches.items():
            # If someone has patched over us, ours stays under theirs and passes calls through.
            if vars(owner).get(name) is ours:
                setattr(owner, name, original)
        _patches.clear()
        targets.clear()


def release() -> None:
    roster = sys.modules.get(__package__ + "._fixes.roster")
    if roster is not None:
        roster.release_all()


def load(target: Target) -> None:
    """Load the fixes and apply the patches that the gate alone does not."""
    with _lock:
        if target.fixes or target.problem or target.layout is None:
            return
        try:
            import wrapt

            from ._fixes import iterators, seams

            for owner, name, factory in seams.patches(target.layout, target.module):
                if (owner, name) not in _patches:
                    original = vars(owner)[name]
                    _patches[owner, name] = original, wrapt.wrap_object(owner, name, factory)
        except (ImportError, AttributeError, KeyError) as error:
            target.give_up(f"patching failed with {error!r}")
        else:
            target.fixes = iterators


def _imported(module: "ModuleType") -> None:
    from . import _adapters

    with _lock:
        known = targets.get(FRAMEWORKS[module.__name__])
        if not enabled or (known and known.module is module):
            return
        target = Target(module)
        targets[target.name] = target
        try:
            target.layout = _adapters.choose(target.name, target.version, module)
            owner = getattr(module, target.layout.gate)
            for name, make in (("__init__", _gate), ("__del__", _careful_finalizer)):
                if name in vars(owner):
                    original = vars(owner)[name]
                    _patches[owner, name] = original, make(target, target.layout, original)
                    setattr(owner, name, _patches[owner, name][1])
        except _adapters.UnknownLayout as error:
            target.give_up(str(error))
        except Exception as error:  # it would otherwise come out of the program's `import torch`
            target.give_up(f"looking at its internals failed with {error!r}")


def _gate(target: Target, layout: "Type[Layout]", original: "Any") -> "Callable[..., None]":
    from functools import wraps

    from ._base import shield

    def is_open() -> bool:
        return targets.get(target.name) is target and not target.problem

    @wraps(original)
    def __init__(self: "Any", *args: "Any", **kwargs: "Any") -> None:
        init = original.__get__(self)
        if not is_open() or not layout.uses_workers(args, kwargs):
            return init(*args, **kwargs)
        if not target.fixes:
            shield.run(None, load, target)  # an import can swallow a Ctrl-C
        if not target.fixes:
            return init(*args, **kwargs)
        try:
            target.fixes.build(layout, target.module, self, original, args, kwargs)
        except BaseException as error:
            target.fixes.abandon(self, error)
            raise error

    vars(__init__)["_torchfix_is_open"] = is_open
    return __init__


def _careful_finalizer(target: Target, layout: "Type[Layout]", original: "Any") -> "Any":
    """The original fails on an object whose constructor was interrupted before it got going."""
    from functools import wraps

    @wraps(original)
    def __del__(self: "Any") -> None:
        if hasattr(self, layout.shutdown_flag):
            original.__get__(self)()

    return __del__


_watcher: "Any" = Watcher(FRAMEWORKS, _imported)
