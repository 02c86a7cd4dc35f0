"""What the code behind a row of the table of patches gets, to make its replacement."""

from functools import wraps
from typing import Any, Callable, Dict, Sequence

from .layout import Layout

# As wrapt calls it: the original, the instance if that is a method, and the arguments.
Wrapper = Callable[[Any, Any, Sequence[Any], Dict[str, Any]], object]

_MARK = "_torchfix_wrapper"


class Site:
    """A name that is about to be replaced, in a framework's class or in a module."""

    def __init__(self, layout: Layout, owner: Any, name: str) -> None:
        self.layout, self.owner, self.name = layout, owner, name
        self.original = vars(owner).get(name)  # None if the class inherits it

    def bind(self, instance: object) -> Callable[..., Any]:
        """The method that ours replaces."""
        original = self.original
        if original is None:  # It is looked up each time, as a profiler may patch the base later.
            original = getattr(super(self.owner, instance), self.name)
        elif hasattr(original, "__get__"):
            original = original.__get__(instance)
        return original  # type: ignore[no-any-return]

    def method(self, ours: Callable[..., object]) -> Callable[..., object]:
        """Give our method the name and signature of the one that it replaces."""
        wraps(getattr(self.owner, self.name))(ours)
        # Another's `wraps` would copy a plain flag, but its function has code of its own.
        setattr(ours, _MARK, ours.__code__)
        return ours


def is_frameworks(method: Any, owner: type) -> bool:
    """Whether this is the class's own method, under no wrapper but ours."""
    while vars(method).get(_MARK, _MARK) is getattr(method, "__code__", None):
        method = method.__wrapped__
    return bool(getattr(method, "__globals__", {}).get("__name__") == owner.__module__)


def wrapper(function: Wrapper) -> Callable[[Site], object]:
    """Turn a wrapt wrapper into what makes a replacement. It never wraps itself."""

    def make(site: Site) -> object:
        if getattr(site.original, "_self_wrapper", None) is function:
            return None
        import wrapt  # This takes up to 110 ms, so it waits for the first loader with workers.

        return wrapt.FunctionWrapper(site.original, function)

    return wraps(function)(make)
