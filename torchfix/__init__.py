"""torchfix-dataloader: PyTorch's DataLoader, made to stop cleanly.

Importing this package turns the fixes on. It never imports torch itself.
"""

# This may run in every Python process of an environment, so it loads next to nothing: not even
# `typing`. The start-up hook knows this file by the distribution's name in its first line.

from . import _patching

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict

__version__ = _patching.VERSION
__all__ = ["disable", "enable", "release", "status"]


def enable() -> None:
    """Turn the fixes on for iterators made from now on. `TORCHFIX_DISABLE` still has its say."""
    _patching.enable()


def disable() -> None:
    """Undo every patch. Iterators that already run finish as they began."""
    _patching.disable()


def release(loader: object = ...) -> None:
    """End the workers of this loader or iterator, or else of all, and wait until they have gone.

    A persistent loader starts new workers at its next epoch. A released iterator raises
    `RuntimeError`. Any other argument, also None, is a `TypeError`.
    """
    if loader is ...:
        _patching.release_all()
    else:
        _patching.release(loader)


def status() -> "Dict[str, Any]":
    """Say which fixes are on, for which torch and loaders, and why any is off."""
    from ._status import collect

    return dict(collect())


enable()
