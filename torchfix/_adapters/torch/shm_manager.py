"""Keep a signal from costing a batch under `file_system` sharing, before torch 1.1.

A process tells torch_shm_manager of each storage that it makes or opens, and waits for the answer
in `poll`. Any handled signal ends that wait, whatever SA_RESTART says, and torch raises
"Interrupted system call" (pytorch/pytorch#14314). So signals are held back during those calls.
"""

from functools import wraps
from typing import Any, Callable

from ..._base import signals
from ..._base.patch import Site
from . import storages

LAYOUTS = ("torch-0.4", "torch-1.0")


def _uninterrupted(function: Callable[..., object]) -> Callable[..., object]:
    @wraps(function)
    def call(*args: Any) -> object:
        with signals.blocked(signals.ASYNCHRONOUS):
            return function(*args)

    return call


def guard_opening(site: Site) -> object:
    return staticmethod(_uninterrupted(getattr(site.owner, site.name)))


def guard_making() -> None:
    for kind in storages.CLASSES:
        kind._share_filename_ = _uninterrupted(kind._share_filename_)
        kind._new_using_filename = staticmethod(_uninterrupted(kind._new_using_filename))
