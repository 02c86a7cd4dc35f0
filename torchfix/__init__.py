"""torchfix-dataloader: PyTorch's DataLoader, made to stop cleanly.

Importing this package turns the fixes on. It never imports torch itself.
"""

# This may run in every Python process of an environment, so it loads next to nothing: not even
# `typing`. The start-up hook knows this file by the distribution's name in its first line.

from . import _patching

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict

__version__ = "0.1.0"
__all__ = ["disable", "enable", "release", "status"]


def enable() -> None:
    """Turn the fixes on for iterators made from now on. `TORCHFIX_DISABLE` still has its say."""
    _patching.enable()


def disable() -> None:
    """Undo every patch. Iterators that already run finish as they began."""
    _patching.disable()


def release() -> None:
    """End the workers of every loader now, and wait until they have gone.

    A persistent loader starts new workers at its next epoch. A released iterator raises
    `RuntimeError`.
    """
    _patching.release()


def status() -> "Dict[str, Any]":
    """Say which fixes are on, for which torch, and why any is off, as JSON-ready data."""
    from ._status import collect

    return dict(collect())


enable()
