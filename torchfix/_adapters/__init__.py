"""One adapter for each iterator layout: the only code that knows a framework's private names."""

from .._base.matrix import LAYOUTS
from .layout import release_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Tuple, Type

    from .layout import Layout


class UnknownLayout(Exception):
    pass


def choose(framework: str, version: str, module: "Any") -> "Type[Layout]":
    """The layout that this version should have, or else any other that the module fits."""
    adapters = __import__(framework, globals(), fromlist=["ADAPTERS"], level=1).ADAPTERS
    release = release_of(version)

    def distance(adapter: "Type[Layout]") -> "Tuple[bool, bool]":
        first, last = map(release_of, LAYOUTS[adapter.name])
        return release < first, release > last

    candidates = sorted(reversed(adapters), key=distance)  # noqa: C414 - ties go to the newer
    for adapter in candidates:
        if adapter.mismatch(module) is None:
            return adapter  # type: ignore[no-any-return]
    expected = candidates[0]
    raise UnknownLayout(
        f"its internals match no layout that torchfix knows "
        f"(against {expected.name}, {expected.mismatch(module)})"
    )
