"""A dataset's error reaches `next()` with its type's name, its text and its traceback.

Runs in turn in a worker (`reduce`), on the reader (`_rebuild`), and on the caller (the rest).

torch sends the exception's class and the formatted traceback, and calls the one with the other. The
main process may not find that class, and the class may refuse the text, or drop it.
"""

import copy
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Dict, Tuple

from ..._base import stdlib
from ..._channel.pickling import Traceback
from ..._reports import events


class WorkerError(RuntimeError, TypeError):
    """Stands for a dataset's exception whose constructor wants more than a text.

    Newer releases of torch raise a RuntimeError for that, and older ones let the constructor's
    TypeError out. A program may catch either.
    """


def is_stock(wrapper: type) -> bool:
    """A program that has changed torch's ExceptionWrapper has its own idea of what to raise."""
    methods = [each for each in vars(wrapper).values() if callable(each)]
    homes = [getattr(each, "__globals__", {}).get("__name__", "") for each in methods]
    return all(home.startswith("torch.") for home in (wrapper.__module__, *homes))


def reduce(wrapper: Any) -> Tuple[object, ...]:
    kind, state = wrapper.exc_type, dict(vars(wrapper))
    base = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    # Out of `next()`, a StopIteration would end the epoch in silence.
    state["exc_type"] = RuntimeError if base in (Exception, StopIteration) else base
    return _rebuild, (type(wrapper), state, bytes(stdlib.dumps(kind)))


def _rebuild(wrapper_class: type, state: Dict[str, Any], pickled_kind: bytes) -> object:
    wrapper: Any = object.__new__(wrapper_class)
    vars(wrapper).update(state)
    with suppress(ImportError, AttributeError):  # Only the worker has imported it, or has made it.
        wrapper.exc_type = stdlib.loads(pickled_kind)
    kind, where = wrapper.exc_type, state.get("where", "in a DataLoader worker process")
    text = f"Caught {kind.__name__} {where}.\nOriginal {wrapper.exc_msg}"
    reraise = partial(_reraise, kind, text, wrapper.exc_msg)
    origin, keys = vars(wrapper).pop("torchfix_origin", ("", {}))
    if origin:
        events.on_dataset_error(kind.__name__, origin, wrapper.exc_msg, keys)
        reraise = partial(_through_frame, origin, reraise)
    if hasattr(wrapper, "reraise"):
        wrapper.reraise = partial(reraise, copy.copy(wrapper).reraise)
    elif kind is not KeyError:  # Before 1.2, `next()` calls the class, and looks for that one.
        wrapper.exc_type = partial(reraise, kind)
    return wrapper


def _reraise(
    kind: type, text: str, traceback: str, as_stock: Callable[..., Exception], *args: str
) -> None:
    try:
        raise as_stock(*args)
    except Exception as error:
        if _shows(error, traceback):
            raise
        if not isinstance(error, kind):
            raise (WorkerError if isinstance(error, TypeError) else RuntimeError)(text) from None
        raise error from Traceback(text)


def _through_frame(origin: str, reraise: Callable[..., None], *args: object) -> None:
    """Raise through a frame that has the origin as its file name.

    Programs match an error's text, its cause and the last line of its traceback. A note would
    become that line, whereas a frame changes none of the three.
    """
    code = compile("reraise(*args)", f"<torchfix: raised in {origin}>", "exec")
    exec(code, {"reraise": reraise, "args": args})


def _shows(error: Exception, traceback: str) -> bool:
    with suppress(Exception):  # Its `__str__` may expect what the original was made from.
        return traceback in str(error)
    return False
