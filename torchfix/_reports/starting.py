"""Add the cause and the cure to an error that has kept a worker from starting."""

import errno
import reprlib
from collections import deque
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Dict, Iterator, Optional, Set, Tuple

from .._base.config import Config
from .._base.deferral import deferral
from .._base.layout import code_of, names_in
from .._channel import by_value
from .._channel.arguments import Arguments
from . import log

_REFUSALS = {
    errno.EAGAIN: "raise the limit on processes and threads (`ulimit -u`, Docker: --pids-limit)",
    errno.ENOMEM: "free some memory",
}
_NAMES = {"init_fn": "worker_init_fn", "initargs": "dataset"}  # users' words for the framework's


def explain_refusal(error: OSError, config: Config, worker: int) -> None:
    """All that `fork` says is "Cannot allocate memory" or "Resource temporarily unavailable"."""
    cure = _REFUSALS.get(error.errno or 0)
    if cure:
        if error.errno == errno.ENOMEM and config.method == "fork":
            cure += ", or set TORCHFIX_START_METHOD=spawn, which needs no copy of this process"
        error.strerror = (
            f"{error.strerror}\n{log.prefix()}the system has refused a process for DataLoader "
            f"worker {worker}, with num_workers={config.size}. Lower num_workers (0 needs no "
            f"process), or {cure}."
        )


def explain_pickling(config: Config, arguments: Arguments, error: Exception) -> None:
    """pickle names only a type, as in "cannot pickle '_thread.lock' object"."""
    # No one object is to blame for the first two. With several arguments, a program may need each.
    is_other = isinstance(error, (MemoryError, RecursionError)) or len(error.args) > 1
    finder = _Finder()
    if is_other or deferral.has_forced(error) or finder.can_pickle(arguments):
        return
    culprit, kind = finder.last, type(finder.last)
    path = _path(_named(arguments), culprit, finder.seen)
    name = f"{kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
    what = f"{path}, of type {name}," if path else f"something of type {name}"
    if kind is FunctionType or issubclass(kind, type):
        cure = (
            "Define it at the top level of a module, or use cloudpickle with Python 3.8 or later."
        )
    else:
        cure = (
            "Have each worker open or make its own, at its first use or in worker_init_fn, and "
            "leave it out of what __getstate__ returns."
        )
    method = config.method
    if config.is_method_by_setting:
        method = f"TORCHFIX_START_METHOD={method}"
    note = f"{what} cannot be pickled, as a DataLoader's workers need under {method}. {cure}"
    error.args = (f"{error}\n{log.prefix()}{note}",)


class _Finder(by_value.Pickler):
    """Pickles once more, to see at which object that fails. No path leads through any other."""

    def __init__(self) -> None:
        super().__init__(len)
        self.last: object = None
        self.seen: Set[int] = set()

    def can_pickle(self, thing: object) -> bool:
        with suppress(Exception):
            self.dump(thing)
            return True
        return False

    def persistent_id(self, thing: object) -> None:
        self.last = thing
        if type(thing) not in (str, bytes, int, float):
            self.seen.add(id(thing))


def _named(arguments: Arguments) -> Dict[str, object]:
    code = code_of(arguments.loop)
    named = dict(zip(code.co_varnames[: code.co_argcount] if code else (), arguments.args))
    if "dataset_holder" in named:  # From torch 2.14, it comes in a list.
        named["dataset"] = named.pop("dataset_holder")[0]
    return {_NAMES.get(name, name): thing for name, thing in named.items()}


def _path(roots: Dict[str, object], culprit: object, seen: Set[int]) -> Optional[str]:
    """The shortest, as in `dataset.datasets[1].index["train"]`."""
    queue = deque(roots.items())
    while queue:
        path, thing = queue.popleft()
        if thing is culprit:
            return path
        with suppress(Exception):  # A proxy can fail at anything.
            for step, part in _parts(thing):
                if id(part) in seen:
                    seen.remove(id(part))
                    queue.append((path + step, part))
    return None


def _parts(thing: Any) -> Iterator[Tuple[str, object]]:
    kind = type(thing)
    if issubclass(kind, dict):
        yield from ((f"[{reprlib.repr(key)}]", part) for key, part in dict.items(thing))
    elif issubclass(kind, (list, tuple, deque)):
        yield from ((f"[{index}]", part) for index, part in enumerate(thing))
    elif kind is FunctionType:
        code: CodeType = thing.__code__
        used = {name: thing.__globals__.get(name) for name in names_in(code)}
        used.update(zip(code.co_freevars, (cell.cell_contents for cell in thing.__closure__ or ())))
        yield from ((f".<variable {name}>", part) for name, part in used.items())
        yield ".__defaults__", thing.__defaults__
    elif kind in (MethodType, partial):
        names = ("__self__", "__func__") if kind is MethodType else ("func", "args", "keywords")
        yield from ((f".{name}", getattr(thing, name)) for name in names)
    if kind is not ModuleType:
        yield from ((f".{name}", part) for name, part in getattr(thing, "__dict__", {}).items())
    for name, member in (item for base in kind.__mro__ for item in vars(base).items()):
        if type(member) is not MemberDescriptorType:  # such as a method that goes by value
            yield f".{name}", member
        elif not name.startswith("__"):  # one of its `__slots__`
            yield f".{name}", getattr(thing, name, None)
