"""Patch a framework in two steps, and record why one stays stock.

Runs on the thread that imports the framework, and on each that starts a loader.

When a framework is imported, one constructor gets a small gate. The first loader with workers that
passes the gate loads the fixes and wrapt, and applies the other patches. So `import torch` and
`num_workers=0` pay for almost nothing.
"""

import sys
from _thread import RLock
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, Dict, Optional

from .. import _adapters
from .._base import settings
from .._contract import Layout, Site
from . import table

if TYPE_CHECKING:
    from .._caller.construction import Constructor


class Target:
    """One framework that the program has imported."""

    def __init__(self, name: str, module: ModuleType) -> None:
        self.name, self.module = name, module
        self.version = str(getattr(sys.modules[name], "__version__", "unknown"))
        self.layout: Optional[Layout] = None
        self.problem: Optional[str] = None  # why it stays stock
        self.constructor: Optional["Constructor"] = None  # once the fixes are loaded

    def install_gate(self) -> None:
        try:
            self.layout = _adapters.choose(self.name, self.version, self.module)
            self.layout.prepare_exit()
            table.apply(table.IMPORT, self.layout, self.module)
            if "stall_report" in settings.Settings().fixes:
                from .._channel import requests

                requests.accept()
        except _adapters.UnknownLayout as error:
            self._give_up(str(error))
        except Exception as error:  # It would otherwise come out of the program's `import torch`.
            self._give_up(f"looking at its internals failed with {error!r}")

    def load(self) -> None:
        with _lock:
            if self.constructor or self.problem or self.layout is None:
                return
            try:
                from .._base import stdlib

                missing = stdlib.missing()
                if missing:
                    return self._give_up(f"this Python has no {missing}")
                from .._caller.construction import Constructor

                constructor = Constructor(self.layout, self.module)
                table.apply(table.LOAD, self.layout, self.module)
            except Exception as error:
                return self._give_up(f"patching failed with {error!r}")
            self.constructor = constructor
            hide_from_dynamo()

    def _give_up(self, problem: str) -> None:
        self.problem = problem
        settings.warn_once(f"{self.name} {self.version} keeps its stock DataLoader: {problem}")
        note_stock(self.layout.kind if self.layout else f"{self.name}'s DataLoader", problem)


DYNAMO = "torch._dynamo"
targets: Dict[str, Target] = {}
_lock = RLock()


def attach(name: str, module: ModuleType) -> None:
    with _lock:
        if name not in targets or targets[name].module is not module:
            targets[name] = Target(name, module)
            targets[name].install_gate()


def detach_all() -> None:
    with _lock:
        table.undo()
        is_loaded = any(target.constructor for target in targets.values())
        if targets:
            from .._channel import requests

            requests.refuse()
        targets.clear()
        if is_loaded:
            from .._caller import calls

            calls.keep_for_running(table.methods_for)


def obstacle() -> Optional[str]:
    """Why new loaders stay stock although their framework is patched."""
    # Our waits would block the hub, and our threads, as greenlets, would run on in forked workers.
    for name, record in (("gevent.monkey", "saved"), ("eventlet.patcher", "already_patched")):
        if getattr(sys.modules.get(name), record, None):
            return f"{name.partition('.')[0]} has monkey-patched the standard library"
    return None


def note_stock(kind: str, reason: str) -> None:
    with suppress(Exception):  # The reason may be that our own modules do not load.
        from .._reports import gather, log

        log.use_file(settings.Settings().log_file)
        gather.note_stock(kind, reason)
        log.flush()


def hide_from_dynamo() -> None:
    if DYNAMO in sys.modules:
        from .._adapters import dynamo

        dynamo.skip_our_code()


def gate(site: Site) -> object:
    """The constructor's wrapper. It is a plain function, because a wrapt wrapper would load
    wrapt."""
    from .._group.deferral import deferral  # `status()` has no need of this, or of ctypes.

    layout, target = site.layout, targets[site.layout.framework]

    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        call = layout.construction(site, self, args, kwargs)
        is_open = targets.get(target.name) is target and not target.problem
        if not is_open or call.worker_count() <= 0:
            return call.init(*args, **kwargs)
        reason = obstacle()
        if reason:
            note_stock(layout.kind, reason)
            return call.init(*args, **kwargs)
        if not target.constructor:
            # Code cannot be hidden from Dynamo before it is imported, so turn Dynamo off meanwhile.
            untraced = getattr(sys.modules.get(DYNAMO), "disable", lambda function: function)
            deferral.run(None, untraced(Target.load), target)  # An import can swallow a Ctrl-C.
        if not target.constructor:
            return call.init(*args, **kwargs)
        try:
            with _lock:
                table.apply(table.EACH, layout, target.module)
            target.constructor.run(call)
        except BaseException as error:
            target.constructor.abandon(self, error)
            raise error

    return site.method(__init__)


def finalizer(site: Site) -> object:
    """The original fails on an object whose constructor was interrupted before it got going."""

    def __del__(self: object) -> None:
        if hasattr(self, site.layout.shutdown_flag):
            site.bind(self)()

    return site.original and site.method(__del__)
