"""Keep `torch.compile` out of our code, as it keeps out of torch's loader.

Runs on the thread that imports Dynamo, or that starts the first loader.

A compiled function that loops over a loader would have Dynamo trace our methods, which takes time
and gains nothing.
"""

import sys
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Iterator

NAME = "torch._dynamo"
_PACKAGE = __name__.partition(".")[0]


def skip_our_code() -> None:
    """Call this whenever Dynamo or more of our modules have been imported."""
    # These are private names of torch's. Without them Dynamo traces us, which only takes time.
    with suppress(Exception):
        skip_code = sys.modules[NAME + ".eval_frame"].skip_code
        for name, module in list(sys.modules.items()):
            if name.startswith(_PACKAGE + "._"):
                for code in _codes_in(name, *vars(module).values()):
                    skip_code(code)
        # That covers calls from the interpreter. This covers those that Dynamo would inline.
        rules = sys.modules.get(NAME + ".skipfiles") or sys.modules[NAME + ".trace_rules"]
        rules.add(_PACKAGE)


def _codes_in(module: str, *things: object) -> Iterator[CodeType]:
    for thing in things:
        if isinstance(thing, CodeType):
            yield thing
            yield from _codes_in(module, *thing.co_consts)
        elif isinstance(thing, (classmethod, staticmethod)):
            yield from _codes_in(module, thing.__func__)
        elif isinstance(thing, property):
            yield from _codes_in(module, thing.fget)
        elif isinstance(thing, type) and thing.__module__ == module:
            yield from _codes_in(module, *vars(thing).values())
        elif isinstance(thing, FunctionType) and thing.__globals__.get("__name__") == module:
            yield from _codes_in(module, thing.__code__)
        elif callable(thing) and getattr(thing, "__module__", None) == module:  # It is decorated.
            yield from _codes_in(module, getattr(thing, "__wrapped__", None))
