"""The error that takes the place of a message that could not make the trip."""

import pickle
import sys
import traceback
from contextlib import suppress
from typing import NamedTuple, Optional, Tuple, Type

from .._base.layout import locate

Original = Optional[Tuple[type, str]]  # the type and text of an exception inside a message
_LONGEST = 100_000  # characters of a traceback. A worker has 1 MB in the status file.
IN_FLIGHT = (
    "Too many references: this user's processes have more descriptors in sockets than this one's "
    "limit on open files. Raise `ulimit -n`"
)
_NO_ROOM = (
    "Too many open files: this process has no room for the descriptors of the tensors that it "
    "was sent. Close some files, keep clones of shared tensors, or raise `ulimit -n`."
)


class Failure(NamedTuple):
    batch: int
    error: Exception


class Traceback(Exception):
    """The text of a traceback, to show as an error's cause."""


def describe(
    error: Exception, where: str, original: Original = None
) -> Tuple[Type[Exception], str]:
    """The type and text to raise in another process, in the form that torch gives its own."""
    kind, text = type(error), f"Caught {type(error).__name__} {where}.\nOriginal {_text(error)}"
    if original is not None:
        kind, text = original[0], f"{original[1]}\nThat error could not be sent as it is. {text}"
    if issubclass(kind, StopIteration):  # Out of `next()`, it would end the epoch in silence.
        return RuntimeError, text
    # A class that is local to a function does not pickle, but one of its bases does.
    for base in kind.__mro__:
        with suppress(Exception):
            if issubclass(base, Exception) and base is not Exception:
                pickle.dumps(base)
                return base, text
    return RuntimeError, text


def rebuild(kind: Type[Exception], text: str) -> Exception:
    with suppress(Exception):  # Its constructor may want other arguments.
        error = kind(_Unquoted(text) if issubclass(kind, KeyError) else text)
        if text in str(error):
            return error
    return RuntimeError(text)


class _Unquoted(str):
    """A KeyError shows the `repr` of its text, which would be one quoted line."""

    def __repr__(self) -> str:
        return str(self)


def write_down(error: Exception) -> bytes:
    """An error as text: one line with the names of its classes, and then its traceback."""
    names = " ".join(f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__)
    return f"{names}\n{_text(error)[-_LONGEST:]}".replace("\0", "").encode(errors="replace")


def read_back(written: str) -> Tuple[Type[Exception], str]:
    """The first of those classes that this process has already imported, and the traceback."""
    names, _, text = written.partition("\n")
    for module, _, name in (each.partition(":") for each in names.split()):
        with suppress(Exception):
            kind = getattr(*locate(sys.modules[module], name))
            if issubclass(kind, Exception):
                return RuntimeError if issubclass(kind, StopIteration) else kind, text
    return RuntimeError, text


def without_frames(error: Exception) -> Exception:
    """An error waits for its turn inside the iterator, so its frames must not hold the iterator."""
    cause = Traceback(f"A message from a DataLoader's queue could not be rebuilt.\n{_text(error)}")
    error.__cause__, error.__context__ = cause, None
    return error.with_traceback(None)


def not_received() -> Exception:
    """The error for descriptors that did not arrive. The kernel drops them without giving a cause
    when this process has no room for them, and torch raises a RuntimeError for that."""
    return RuntimeError(_NO_ROOM)


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))
