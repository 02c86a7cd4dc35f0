"""What `torchfix.status()` returns."""

import sys
from typing import Any, Dict, Optional

from . import _patching
from ._base import settings


def collect() -> Dict[str, Any]:
    current = settings.read()
    frameworks = {name: _framework(name) for name in _patching.FRAMEWORKS.values()}
    reason = _why_all_off(current, frameworks)
    fixes = {}
    for name in settings.FIXES:
        why = reason or (None if name in current.fixes else "TORCHFIX_DISABLE names it")
        fixes[name] = {"on": why is None, "reason": why}
    return {
        "enabled": _patching.enabled and bool(current.fixes),
        "frameworks": frameworks,
        "fixes": fixes,
        "settings": {
            "TORCHFIX_GRACE_SECONDS": current.grace,
            "TORCHFIX_STALL_SECONDS": current.stall,
            "TORCHFIX_START_METHOD": current.start_method,
        },
    }


def _framework(name: str) -> Dict[str, Any]:
    target = _patching.targets.get(name)
    if target is None:
        version = getattr(sys.modules.get(name), "__version__", None)
        reason = "not imported" if _patching.enabled else "torchfix is off"
        return {"version": version and str(version), "layout": None, "on": False, "reason": reason}
    _patching.load(target)  # so that "on" is a fact and not a plan
    return {
        "version": target.version,
        "layout": target.layout and target.layout.name,
        "on": target.problem is None,
        "reason": target.problem,
    }


def _why_all_off(current: settings.Settings, frameworks: Dict[str, Any]) -> Optional[str]:
    if not current.fixes:
        return "TORCHFIX_DISABLE turns all fixes off"
    if not _patching.enabled:
        return "torchfix.disable() was called"
    if _patching.obstacle():
        return _patching.obstacle()
    if any(framework["on"] for framework in frameworks.values()):
        return None
    problems = [target.problem for target in _patching.targets.values()]
    return problems[0] if problems else "torch is not imported yet"
