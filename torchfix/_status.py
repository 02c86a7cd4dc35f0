"""What `torchfix.status()` returns. Runs on any thread of the program's.

It must not load the fixes in a program that has run no loader, so it looks at `sys.modules` first.
"""

import sys
from typing import TYPE_CHECKING, Dict, List, Optional, Tuple, Union

from . import _patching
from ._base import settings
from ._base.protocols import TypedDict
from ._patching import VERSION, gate

if TYPE_CHECKING:
    from ._reports.gather import Loader, LoaderTotals


class Switch(TypedDict):
    on: bool
    reason: Optional[str]  # why it is off


class Framework(Switch):
    version: Optional[str]
    layout: Optional[str]


class Status(TypedDict):
    version: str
    enabled: bool
    frameworks: Dict[str, Framework]
    fixes: Dict[str, Switch]
    settings: Dict[str, Union[float, str, None]]
    loaders: List["Loader"]
    totals: List["LoaderTotals"]


def collect() -> Status:
    current = settings.Settings()
    frameworks = {name: _framework(name) for name in _patching.FRAMEWORKS.values()}
    reason = _why_all_off(current, frameworks)
    fixes: Dict[str, Switch] = {}
    for name in settings.FIXES:
        why = reason or (None if name in current.fixes else "TORCHFIX_DISABLE names it")
        why = why or _obstacle(name)
        fixes[name] = {"on": why is None, "reason": why}
    loaders, totals = _loaders()
    return {
        "version": VERSION,
        "enabled": _patching.enabled and bool(current.fixes),
        "frameworks": frameworks,
        "fixes": fixes,
        "settings": {
            "TORCHFIX_GRACE_SECONDS": settings.DEFAULT_GRACE
            if current.grace is None
            else current.grace,
            "TORCHFIX_STALL_SECONDS": current.stall,
            "TORCHFIX_TIMEOUT_SECONDS": current.timeout or None,
            "TORCHFIX_RETRIES": current.retries,
            "TORCHFIX_START_METHOD": current.start_method,
            "TORCHFIX_LOG_FILE": current.log_file,
        },
        "loaders": loaders,
        "totals": totals,
    }


def _loaders() -> Tuple[List["Loader"], List["LoaderTotals"]]:
    if f"{__package__}._reports.gather" not in sys.modules:
        return [], []
    from ._reports import gather

    if not _patching.has_run_loader():
        return gather.all_loaders([]), []
    from ._caller import stopping

    stopping.forget_inherited()
    return gather.all_loaders(stopping.groups()), gather.loaders_totals()


def _framework(name: str) -> Framework:
    target = gate.targets.get(name)
    if target is None:
        version = getattr(sys.modules.get(name), "__version__", None)
        # On torch 1.0, `import torch` does not import the loader, so there is nothing to patch yet.
        waiting = "its DataLoader is not imported yet" if name in sys.modules else "not imported"
        reason = waiting if _patching.enabled else "torchfix is off"
        return {
            "version": str(version) if version else None,
            "layout": None,
            "on": False,
            "reason": reason,
        }
    target.load()  # Until the patches are in, "on" would only be a guess.
    return {
        "version": target.version,
        "layout": target.layout.name if target.layout else None,
        "on": target.problem is None,
        "reason": target.problem,
    }


def _obstacle(fix: str) -> Optional[str]:
    """What this system lacks for a fix that is otherwise on."""
    from ._base import files
    from ._worker import inherited

    if fix == "inherited_garbage":
        return inherited.garbage_obstacle()
    if fix == "file_positions":
        return inherited.files_obstacle()
    if fix != "shared_memory":
        return None
    layouts = [each.layout for each in gate.targets.values() if each.layout and not each.problem]
    reasons = [layout.sharing_obstacle() for layout in layouts]
    if all(reasons):
        return reasons[0]
    cause = files.why_no_memory_file()
    return cause and f"{cause}, so batches need room in /dev/shm. Open files are still spared"


def _why_all_off(current: settings.Settings, frameworks: Dict[str, Framework]) -> Optional[str]:
    if not current.fixes:
        return "TORCHFIX_DISABLE turns all fixes off"
    if not _patching.enabled:
        return "torchfix.disable() was called"
    if gate.obstacle():
        return gate.obstacle()
    if any(framework["on"] for framework in frameworks.values()):
        return None
    problems = [target.problem for target in gate.targets.values()]
    awaited = "torch.utils.data" if "torch" in sys.modules else "torch"
    return problems[0] if problems else f"{awaited} is not imported yet"
