"""The `status` and `doctor` commands, as text and as JSON."""

import importlib
import json
import os
import platform
import shutil
import sys
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Dict, List, Optional

from .. import _patching, _status
from .._base import system
from . import hook

if TYPE_CHECKING:
    from .._doctor.experiments import Result


class _Facts(_status.Status):
    python: str
    hooks: List[str]
    name_clash: Optional[str]


def _paint(text: str, good: bool, width: int = 0) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    # Of Windows's consoles, only its Terminal is sure to understand these sequences.
    plain = plain or (os.name == "nt" and "WT_SESSION" not in os.environ)
    if plain or not sys.stdout.isatty():
        return text.ljust(width)
    return f"\x1b[{32 if good else 31}m{text}\x1b[0m" + " " * (width - len(text))


def _collect(clash: Optional[str], *frameworks: str) -> _Facts:
    _patching.enable()
    failures = {}
    for module, name in _patching.FRAMEWORKS.items():
        if name in frameworks:
            try:
                with redirect_stdout(sys.stderr):  # This keeps the JSON clean.
                    found = find_spec(name) and importlib.import_module(module)
                failures[name] = None if found else "not installed"
            except Exception as error:
                failures[name] = f"importing it failed with {error!r}"
    facts = _status.collect()
    for name, failure in failures.items():
        if failure:
            facts["frameworks"][name]["reason"] = failure
    loaded = any(framework["version"] for framework in facts["frameworks"].values())
    if clash or not loaded:
        reason = "name clash" if clash else f"torch: {failures['torch']}"
        facts["fixes"] = {name: {"on": False, "reason": reason} for name in facts["fixes"]}
    if clash:
        facts["enabled"] = False
        for framework in facts["frameworks"].values():
            framework["on"], framework["reason"] = False, "name clash"
    hooks = [str(path) for path in hook.installed()]
    return {"python": platform.python_version(), **facts, "hooks": hooks, "name_clash": clash}


def status(as_json: bool, clash: Optional[str]) -> int:
    facts = _collect(clash, *_patching.FRAMEWORKS.values())
    if as_json:
        print(json.dumps(facts, indent=2))
        return 0

    def state(item: _status.Switch) -> str:
        return _paint("on", True) if item["on"] else f"{_paint('off', False)}: {item['reason']}"

    rows = [("torchfix", facts["version"]), ("python", facts["python"])]
    for name, item in facts["frameworks"].items():
        if item["version"]:
            rows.append((name, f"{item['version']}, layout {item['layout']}, {state(item)}"))
        else:
            rows.append((name, str(item["reason"])))
    rows += [(f"fix {name}", state(item)) for name, item in facts["fixes"].items()]
    for name, value in facts["settings"].items():
        rows.append((name, f"{value:g}" if isinstance(value, (int, float)) else value or "not set"))
    rows.append(("start-up hook", ", ".join(facts["hooks"]) or "none"))
    rows.append(("name clash", _paint(clash, False) if clash else "none"))
    for name, text in rows:
        print(f"{name:26}{text}")
    return 0


def _limits() -> Dict[str, Optional[int]]:
    limits: Dict[str, Optional[int]] = {"dev_shm_bytes": None, "open_files": None}
    with suppress(OSError):
        limits["dev_shm_bytes"] = shutil.disk_usage(system.SHARED_MEMORY).total
    if hasattr(os, "sysconf"):
        limits["open_files"] = os.sysconf("SC_OPEN_MAX")
    return limits


def doctor(as_json: bool, clash: Optional[str]) -> int:
    facts = _collect(clash, "torch")
    torch = facts["frameworks"]["torch"]
    problem = clash or (None if torch["version"] else f"torch: {torch['reason']}")
    results, limits = [], _limits()
    if not problem:
        from .._doctor import experiments

        if not as_json:
            print(f"torch {torch['version']}, Python {facts['python']}")
            size = limits["dev_shm_bytes"]
            mount = "none" if size is None else f"{size / 2**20:.0f} MiB" if size else "no limit"
            if limits["open_files"] is not None:
                print(f"/dev/shm: {mount}. Limit on open files: {limits['open_files']}")
            for name, fix in facts["fixes"].items():
                if not fix["on"]:
                    print(f"fix {name} is off: {fix['reason']}")
            print(f"\n{'':44}{'torchfix':10}stock", flush=True)
        for result in experiments.run_all():
            results.append(result)
            if not as_json:
                _print_row(result)
    passed = not problem and all(result["patched"]["ok"] for result in results)
    if as_json:
        found = {"ok": passed, "problem": problem, "limits": limits, "experiments": results}
        print(json.dumps({**facts, **found}, indent=2))
    elif problem:
        print(f"torchfix-dataloader: cannot run the experiments. {problem}", file=sys.stderr)
    else:
        ours = sum(each["patched"]["ok"] for each in results)
        faults = sum(not (each["stock"]["ok"] or each["is_choice"]) for each in results)
        print(f"\nOf {len(results)}, torchfix passes {ours}. Stock torch fails {faults}.")
    return 0 if passed else 1


def _print_row(result: "Result") -> None:
    ours, stock = result["patched"], result["stock"]
    cells = [_paint("ok" if s["ok"] else "FAIL", s["ok"], w) for s, w in ((ours, 10), (stock, 9))]
    if result["is_choice"] and not stock["ok"]:
        cells[1] = "differs".ljust(9)
    print(f"{result['title']:44}{''.join(cells)}{stock['detail']}".rstrip(), flush=True)
    if not ours["ok"]:
        print(f"    with torchfix: {ours['detail']}", flush=True)
