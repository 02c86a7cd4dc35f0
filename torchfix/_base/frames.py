"""What frames and code objects tell about the program. Runs anywhere, also in signal handlers."""

import dis
import os
import signal
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import List, Optional, Tuple

_PACKAGES = ("torchfix", "torch", "torchdata", "mxnet", "wrapt")
_STANDARD = (os.path.dirname(os.__file__), "<frozen ")
# These are the instructions of `try` and `with`, before and from Python 3.11.
_CATCHING = {"SETUP_EXCEPT", "SETUP_FINALLY", "SETUP_WITH", "PUSH_EXC_INFO"}
_PACKAGE = __name__.partition(".")[0]
# Python also drops an exception that leaves one of these: the weak reference callback of a module's
# import lock, and the generator whose closing ends an iterator's workers.
_CALLBACKS = (("importlib._bootstrap", "cb"), (f"{_PACKAGE}._caller.stopping", "_until_dropped"))
_WORKERS_FIRST = (f"{_PACKAGE}._worker.main", "main")
ROOT = os.path.dirname(os.path.dirname(sys._getframe().f_code.co_filename))
_RUNTIME = "adapters base caller channel contract group patching reports supervisor worker".split()
_OURS = tuple(os.path.join(ROOT, f"_{name}") for name in _RUNTIME)


def is_ours(file: str) -> bool:
    """Whether this code is part of the patches, and so left out of stacks and tracebacks."""
    return file.startswith(_OURS)


def in_finalizer(frame: Optional[FrameType]) -> bool:
    """Whether an exception would be printed and dropped, as far as the frames show that."""
    while frame is not None:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (
            name == "__del__"
            or module in ("weakref", "_weakrefset")
            or (module, name) in _CALLBACKS
        ):
            return True
        # A forked worker also has the frames of the code that started its loader. They never run.
        frame = None if (module, name) == _WORKERS_FIRST else frame.f_back
    return False


def may_catch(frame: Optional[FrameType], signum: int, below: CodeType) -> bool:
    """Whether the program's own code, called from `below`, may expect this signal's exception.

    That is a sampler which gives a query a time limit. Most `try` blocks are not meant for a
    Ctrl-C, so for SIGINT the function must name `KeyboardInterrupt`.
    """
    while frame is not None and frame.f_code is not below:
        code = frame.f_code
        if _is_programs(frame) and _catches(code):
            if signum != signal.SIGINT or "KeyboardInterrupt" in code.co_names:
                return True
        frame = frame.f_back
    return False


def _is_programs(frame: FrameType) -> bool:
    file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    is_standard = file.startswith(_STANDARD) and "-packages" not in file
    return package not in _PACKAGES and not is_standard


@lru_cache(maxsize=64)
def _catches(code: CodeType) -> bool:
    return any(instruction.opname in _CATCHING for instruction in dis.get_instructions(code))


# Looking at a framework's or a program's code without running it.


def resolve(owner: object, dotted: str) -> Tuple[object, str]:
    """The object that has the last part of a dotted name, and that part."""
    *path, name = dotted.split(".")
    for step in path:
        owner = getattr(owner, step)
    return owner, name


def code_of(function: object) -> Optional[CodeType]:
    while hasattr(function, "__wrapped__"):  # A profiler or a tracer may have patched it.
        function = function.__wrapped__
    return getattr(function, "__code__", None)


def parameters(function: object) -> Tuple[str, ...]:
    """The names of its positional parameters. It has none if a wrapper hides its code."""
    code = code_of(function)
    return code.co_varnames[: code.co_argcount] if code else ()


def names_in(code: Optional[CodeType]) -> List[str]:
    """The names that it uses, also in comprehensions, where torch 0.4 makes its processes."""
    if not isinstance(code, CodeType):
        return []
    return [*code.co_names, *(name for each in code.co_consts for name in names_in(each))]
