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
    from typing import Any, Callable, Dict, List, Optional, Tuple, Type

    from ._adapters.layout import Layout

FRAMEWORKS = {
    "torch.utils.data.dataloader": "torch",
    "torchdata.stateful_dataloader.stateful_dataloader": "torchdata",
    "mxnet.gluon.data.dataloader": "mxnet",
}
_DYNAMO = "torch._dynamo"
_ABSENT = object()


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
_patches: "List[Tuple[Any, str, Any, Any]]" = []  # owner, name, original and ours, oldest first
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
    for name in (*FRAMEWORKS, _DYNAMO):
        if name in sys.modules:
            __import__(name)  # only waits, in case another thread is halfway through it
            _imported(sys.modules[name])


def disable() -> None:
    global enabled
    with _lock:
        enabled = False
        if _watcher in sys.meta_path:
            sys.meta_path.remove(_watcher)
        while _patches:
            owner, name, original, ours = _patches.pop()
            # If someone has patched over us, ours stays under theirs and passes calls through.
            if vars(owner).get(name) is ours:
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
        loaded = next(filter(None, (target.fixes for target in targets.values())), None)
        targets.clear()
        if loaded:
            loaded.methods.keep_for_running()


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
            from ._fixes import iterators, seams

            for owner, name, ours in list(seams.patches(target.layout, target.module)):
                if not any(patch[:2] == (owner, name) and name != "__del__" for patch in _patches):
                    _replace(owner, name, ours)
        except (ImportError, AttributeError, KeyError) as error:
            target.give_up(f"patching failed with {error!r}")
        else:
            target.fixes = iterators
            _hide_from_dynamo()


def obstacle() -> "Optional[str]":
    """Why new loaders stay stock although their framework is patched."""
    # Our waits would block the hub, and our threads, as greenlets, would run on in forked workers.
    for name, record in (("gevent.monkey", "saved"), ("eventlet.patcher", "already_patched")):
        if getattr(sys.modules.get(name), record, None):
            return f"{name.partition('.')[0]} has monkey-patched the standard library"
    return None


def _replace(owner: "Any", name: str, ours: "Any") -> None:
    _patches.append((owner, name, vars(owner).get(name, _ABSENT), ours))
    setattr(owner, name, ours)


def _hide_from_dynamo() -> None:
    if _DYNAMO in sys.modules:
        from ._adapters import dynamo

        dynamo.skip_our_code()


def _imported(module: "ModuleType") -> None:
    from . import _adapters

    if module.__name__ == _DYNAMO:
        return _hide_from_dynamo()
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
                    _replace(owner, name, make(target, target.layout, vars(owner)[name]))
        except _adapters.UnknownLayout as error:
            target.give_up(str(error))
        except Exception as error:  # it would otherwise come out of the program's `import torch`
            target.give_up(f"looking at its internals failed with {error!r}")


def _gate(target: Target, layout: "Type[Layout]", original: "Any") -> "Callable[..., None]":
    from functools import wraps

    from ._base import shield

    @wraps(original)
    def __init__(self: "Any", *args: "Any", **kwargs: "Any") -> None:
        init = original.__get__(self)
        is_open = targets.get(target.name) is target and not target.problem
        if not is_open or not layout.uses_workers(args, kwargs) or obstacle():
            return init(*args, **kwargs)
        if not target.fixes:
            # Code cannot be hidden from Dynamo before it is imported, so turn that off meanwhile.
            untraced = getattr(sys.modules.get(_DYNAMO), "disable", lambda function: function)
            shield.run(None, untraced(load), target)  # an import can swallow a Ctrl-C
        if not target.fixes:
            return init(*args, **kwargs)
        try:
            with _lock:
                for patch in target.fixes.seams.pin_patches(layout, target.module):
                    _replace(*patch)
            target.fixes.build(layout, target.module, self, original, args, kwargs)
        except BaseException as error:
            target.fixes.abandon(self, error)
            raise error

    return __init__


def _careful_finalizer(target: Target, layout: "Type[Layout]", original: "Any") -> "Any":
    """The original fails on an object whose constructor was interrupted before it got going."""
    from functools import wraps

    @wraps(original)
    def __del__(self: "Any") -> None:
        if hasattr(self, layout.shutdown_flag):
            original.__get__(self)()

    vars(__del__)["_torchfix_wrapper"] = __del__.__code__  # type: ignore[attr-defined]
    return __del__


_watcher: "Any" = Watcher({*FRAMEWORKS, _DYNAMO}, _imported)
