"""The TORCHFIX_ environment variables. Runs anywhere.

They are read anew for each iterator, so a notebook can change one between two loops. People type
them into job scripts, Dockerfiles and YAML, so quotes, spaces and letter case do not matter. A
value that still makes no sense gives one warning and the default: a typo must not end a job that
has waited a day in a queue.

`import torchfix` loads this if any of them is set, so it does without `typing`.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, Final, FrozenSet, Optional, TypeVar, Union

    T = TypeVar("T")

FIXES = (
    *("interrupts", "shutdown", "pin_loop", "worker", "dead_worker", "stall_report"),
    *("shared_memory", "inherited_garbage", "file_positions", "spawning"),
)
DEFAULT_GRACE = 5.0  # torch waits this long for each worker: its MP_STATUS_CHECK_INTERVAL
_YES = ("1", "true", "yes", "on", "y", "t")
_NO = ("0", "false", "no", "off", "n", "f", "none")
_NAMES = "DISABLE GRACE_SECONDS STALL_SECONDS TIMEOUT_SECONDS RETRIES START_METHOD LOG_FILE".split()
_UNITS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_WARNED = "_TORCHFIX_WARNED"
_paths: "Dict[str, str]" = {}  # what each path meant when it was first read


class Settings:
    def __init__(self) -> None:
        _check_names()
        self.fixes: "Final" = frozenset(FIXES) - _disabled()
        self.grace: "Final" = _seconds("TORCHFIX_GRACE_SECONDS", None)
        self.stall: "Final" = _seconds("TORCHFIX_STALL_SECONDS", 300.0)
        self.timeout: "Final" = _seconds("TORCHFIX_TIMEOUT_SECONDS", 0.0)
        self.retries: "Final" = _count("TORCHFIX_RETRIES")
        self.start_method: "Final" = _start_method()
        self.log_file: "Final" = _path("TORCHFIX_LOG_FILE")


def is_news(message: str) -> bool:
    """True only the first time that a job has this message.

    A spawned worker imports torchfix again, and would repeat each warning in each epoch. So the
    record is a list of checksums in an environment variable, which the workers inherit.
    """
    import zlib

    mark, given = f"{zlib.crc32(ascii(message).encode()):08x}", os.environ.get(_WARNED, "")
    if mark in given.split():
        return False
    os.environ[_WARNED] = f"{given} {mark}".strip()
    return True


def warn_once(message: str) -> None:
    import warnings

    if not is_news(message):
        return
    try:
        warnings.warn_explicit(message, RuntimeWarning, "torchfix", 0, module="torchfix")
    except RuntimeWarning:  # `-W error` must not let a warning of ours end the program.
        print("torchfix:", message, file=sys.stderr)


def parse_seconds(text: str) -> "Optional[float]":
    """The seconds in a time such as `90`, `1.5m` or `2 hours`, or None if it is not one."""
    text = text.strip().lower()
    number = text.rstrip("abcdefghijklmnopqrstuvwxyz")
    try:
        seconds = float(number) * _UNITS[text[len(number) :]]
    except (ValueError, KeyError):
        return None
    return seconds if 0 <= seconds < float("inf") else None


def _check_names() -> None:
    """Without this, a job with a misspelt TORCHFIX_RETRY runs for days with no retries."""
    for name in [each for each in os.environ if each[:9].upper() in ("TORCHFIX_", "TORCH_FIX")]:
        if not name.startswith("TORCHFIX_") or name[9:] not in _NAMES:
            import difflib

            (nearest,) = difflib.get_close_matches(name[9:].upper(), _NAMES, n=1, cutoff=0)
            warn_once(f"{name} is not a setting, and is ignored. The nearest is TORCHFIX_{nearest}")


def _stripped(name: str) -> str:
    return os.environ.get(name, "").strip().strip("\"'").strip()


def _typed(name: str) -> str:
    return _stripped(name).lower()


def _complain(name: str, problem: str) -> None:
    warn_once(f"{name}={os.environ[name]!r} {problem}")


def _disabled() -> "FrozenSet[str]":
    words = _typed("TORCHFIX_DISABLE").replace("-", "_").replace(",", " ").split()
    unknown = [word for word in words if word not in (*FIXES, *_YES, *_NO, "all")]
    if unknown:
        _complain(
            "TORCHFIX_DISABLE",
            f"has no meaning for {', '.join(unknown)}, which is ignored. "
            f"Give 1, 0, or a comma-separated list of: {', '.join(FIXES)}",
        )
    return frozenset(FIXES if {*_YES, "all"}.intersection(words) else words)


def _seconds(name: str, default: "T") -> "Union[float, T]":
    text = _typed(name)
    seconds = parse_seconds(text)
    if seconds is not None:
        return seconds
    if text in _NO:
        return 0.0
    if text and text not in _YES:
        _complain(name, "is not a time such as 90, 45s, 30m or 2h, or 'off'. Using the default")
    return default


def _count(name: str) -> int:
    text = _typed(name)
    if text.isdecimal():
        return int(text)
    if text and text not in (*_YES, *_NO):
        _complain(name, "is not a whole number (0 or more) or 'off'. Using the default")
    return int(text in _YES)


def _path(name: str) -> "Optional[str]":
    text = _stripped(name)
    if not text or text.lower() in _NO:
        return None
    try:  # Hydra and others change the working directory after the start.
        return _paths.setdefault(text, os.path.abspath(os.path.expanduser(text)))
    except OSError:  # That directory has been removed.
        return _paths.get(text, text)


def _start_method() -> "Optional[str]":
    text = _typed("TORCHFIX_START_METHOD")
    valid = ("fork", "spawn", "forkserver") if hasattr(os, "fork") else ("spawn",)
    if text in valid:
        return text
    if text and text not in (*_NO, "default"):
        _complain("TORCHFIX_START_METHOD", f"is ignored. Give one of: {', '.join(valid)}")
    return None
