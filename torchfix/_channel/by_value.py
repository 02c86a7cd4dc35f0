"""Pickle a worker's arguments, also those that pickle refuses or that the worker could not find.

pickle sends a function or a class as its name, and the worker imports that. A lambda and a local
class have no such name. A notebook's class has one, but a worker cannot import a notebook. Under
fork nothing is pickled, so such programs have worked until Python 3.14 changed the default.

For just those objects we ask cloudpickle, which sends their code. All else goes as on stock: a
tensor is shared, and a class that the worker can import is imported. cloudpickle's own pickler
would send everything in the main script by value, and fail on a lock that one of its methods uses.

This needs `reducer_override`, which Python calls from 3.8.
"""

import functools
import io
import pickle
import sys
import weakref
from collections import OrderedDict
from contextlib import suppress
from functools import lru_cache
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, Callable, Dict, List, MutableMapping, Optional, Set, Tuple

from .._base import stdlib
from . import pickling

Key = Tuple[int, str]  # a class's or a function's id in the main process, and its name
Sent = Dict[Key, object]

_MAIN = ("__main__", "__mp_main__")  # The main script has the second name in a spawned process.
_VIEWS = (view for kind in (dict, OrderedDict) for view in (kind.keys, kind.values, kind.items))
# Besides functions and classes, datasets often hold these, and pickle refuses them.
_REFUSED: Set[type] = {
    ModuleType,
    MappingProxyType,
    *(type(view(OrderedDict())) for view in _VIEWS),
}
_CACHED = type(lru_cache()(int))
_WATCHED = {FunctionType, _CACHED, *_REFUSED}
# cloudpickle would turn an open text file into a StringIO, in which a byte offset leads to another
# line, and a view of floats into bytes. An error is better than wrong samples.
_ALTERED = (io.TextIOWrapper, memoryview)
_known: MutableMapping[Key, object] = weakref.WeakValueDictionary()


class Pickler(ForkingPickler):
    def __init__(self, write: Callable[[bytes], object]) -> None:
        super().__init__(SimpleNamespace(write=write))
        self.sent: Sent = {}  # what has gone by value
        self._cloud: Any = None  # cloudpickle's pickler, once it is needed

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if not (kind in _WATCHED or issubclass(kind, type)) or kind in self.dispatch_table:
            return NotImplemented
        if kind in _REFUSED:
            self._load_cloudpickle()  # That puts its reducer in our table.
            return NotImplemented
        if _is_importable(thing) or not self._load_cloudpickle():
            return NotImplemented
        if kind is _CACHED:  # cloudpickle would send this function's name.
            return _with_cache, (thing.__wrapped__, thing.cache_info().maxsize)
        key = id(thing), thing.__qualname__
        self.sent[key] = _known[key] = thing
        if kind is FunctionType and thing.__globals__.get("__name__") in _MAIN:
            # It would get globals of its own, and miss what `worker_init_fn` assigns to one.
            self._cloud.globals_ref.setdefault(id(thing.__globals__), _MAIN_GLOBALS)
        return self._cloud.reducer_override(thing)

    def _load_cloudpickle(self) -> bool:
        if self._cloud is None:
            with suppress(ImportError):  # The error is then pickle's own, as on stock.
                import cloudpickle

                self._cloud = cloudpickle.Pickler(io.BytesIO())
                for kind, reducer in self._cloud.dispatch_table.items():
                    if kind not in _ALTERED:
                        self.dispatch_table.setdefault(kind, reducer)
                self.dispatch_table.setdefault(functools.cached_property, _reduce_property)
        return self._cloud is not None


def _with_cache(function: Callable[..., object], size: Optional[int]) -> object:
    return lru_cache(size, typed=True)(function)  # Python 3.8 does not tell whether it was typed.


def _reduce_property(cached: Any) -> Any:
    """Before Python 3.12, a `cached_property` has a lock."""
    return type(cached), (cached.func,), {"attrname": cached.attrname}


def _is_importable(thing: Any) -> bool:
    try:
        pickle.dumps(thing)
    except Exception:
        return False
    # A frozen program has no script, and yet its workers run its main module.
    if thing.__module__ not in _MAIN or getattr(sys, "frozen", False):
        return True
    script = stdlib.main_script()
    return script is not None and thing.__qualname__.partition(".")[0] not in _guarded(script)


@lru_cache(maxsize=None)
def _guarded(script: str) -> Set[str]:
    """The names that only its `if __name__ == "__main__":` block defines, which a worker skips."""
    import ast

    def defined(statements: List[ast.stmt]) -> Set[str]:
        nodes = [node for statement in statements for node in ast.walk(statement)]
        stores = (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store))
        return {getattr(each, "name", "") for each in nodes} | {
            getattr(n, "id", "") for n in stores
        }

    try:
        with io.FileIO(script) as file:
            statements = ast.parse(file.read(), script).body
    except (OSError, SyntaxError, ValueError):  # It may be compiled, or in an archive.
        return set()
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    guards = {ast.dump(ast.parse(test, mode="eval").body) for test in tests}
    inside: List[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, ast.If) and ast.dump(statement.test) in guards:
            inside, statement.body = inside + statement.body, []
    return defined(inside) - defined(statements)


def _main_globals() -> Dict[str, object]:
    """The globals of a worker's main script. Its module has only a copy of them."""
    copy = vars(sys.modules["__main__"])
    things = list(copy.values())
    things += [m for each in things if issubclass(type(each), type) for m in vars(each).values()]
    used = (each.__globals__ for each in things if type(each) is FunctionType)
    return next((each for each in used if each.get("__name__") == _MAIN[1]), copy)


_MAIN_GLOBALS = pickling.OnUnpickle(_main_globals)


# The way back. A batch may hold an instance of such a class, which must arrive as one of the
# program's own class. Sent by value again, the worker's copy would overwrite that class's methods.


def note_received(received: Sent) -> None:
    """From now on, this worker pickles each of these as its key."""
    keys = {id(thing): (key, thing) for key, thing in received.items()}
    _known.update(received)
    if keys:
        pickling.override = lambda thing: (
            (_look_up, (keys[id(thing)][0],)) if id(thing) in keys else NotImplemented
        )


def _look_up(key: Key) -> object:
    return _known[key]
