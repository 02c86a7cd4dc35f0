"""Whether a handler of the program's is also the dataset's, and so has to run in a worker too.

A stream may end when a handler has set a flag. A forked worker has its own copy of that flag, so
if only the main process ran the handler, the stream would never end.
"""

import dis
import gc
import inspect
import signal
import threading
from functools import partial
from types import FrameType, FunctionType, ModuleType
from typing import List

from .._base.layout import code_of, names_in

# A flag is near the dataset. Walking all of its samples would take long, and copy their pages.
_MOST_OBJECTS, _MOST_ITEMS = 20000, 1000


def is_datasets(handler: object, signum: int, dataset: object) -> bool:
    held, owners = _held_by(dataset), _owners(handler)
    if signum == signal.SIGTERM:
        # Stock's workers never run this handler. If a trainer that the dataset points back to saved
        # its model here, each worker's stale copy would overwrite the checkpoint.
        owners = [each for each in owners if each is dataset or not _holds_model(each)]
    return not {*map(id, owners)}.isdisjoint(map(id, held)) or _sets_global(handler, held)


def _owners(handler: object) -> List[object]:
    """The objects on which the handler may set a flag."""
    if isinstance(handler, partial):
        return [*_owners(handler.func), *handler.args[:1]]
    if isinstance(handler, FunctionType):  # as in `lambda *_: event.set()`
        named = inspect.getclosurevars(handler)
        things = (*named.nonlocals.values(), *named.globals.values())
        return [each for each in things if type(each) is threading.Event]
    return [getattr(handler, "__self__", handler)]


def _sets_global(handler: object, held: List[object]) -> bool:
    """Whether it assigns to a global variable that a method of one of these objects names."""
    if not isinstance(handler, FunctionType):
        return False
    flags = {each.argval for each in dis.get_instructions(handler) if each.opname == "STORE_GLOBAL"}
    kinds = {kind for each in held for kind in type(each).__mro__}
    methods = (
        each for k in kinds if k.__module__ == handler.__module__ for each in vars(k).values()
    )
    return any(flags.intersection(names_in(code_of(each))) for each in methods)


def _holds_model(thing: object) -> bool:
    return any(hasattr(type(each), "named_parameters") for each in _held_by(thing))


def _held_by(root: object) -> List[object]:
    """It and what it refers to, nearest first. Classes and modules would lead to everything."""
    found, seen = [root], {id(root)}
    for thing in found:
        kind = type(thing)
        if len(found) > _MOST_OBJECTS or issubclass(kind, (type, ModuleType, FrameType)):
            continue
        if kind in (list, tuple, dict, set) and len(thing) > _MOST_ITEMS:  # type: ignore[arg-type]
            continue
        parts = thing.__closure__ or () if type(thing) is FunctionType else gc.get_referents(thing)
        found += [each for each in parts[:_MOST_ITEMS] if id(each) not in seen]
        seen.update(map(id, parts[:_MOST_ITEMS]))
    return found
