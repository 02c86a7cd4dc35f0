"""`torchfix-dataloader run` puts this folder on PYTHONPATH, which child interpreters inherit."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Optional

_HERE = os.path.dirname(os.path.abspath(__file__))
_SITE = os.path.normpath(os.path.join(_HERE, "..", "..", ".."))


class _Lender:
    """The last of the finders. It gives our package to a Python of another environment."""

    def find_spec(self, name: str, *_: object) -> "Optional[ModuleSpec]":
        # The variable has the minor version of our own Python. What we have installed for that one
        # may not parse on an older.
        is_older = sys.version_info[1] < int(os.getenv("_TORCHFIX_RUN", 99))
        needed = () if is_older else ("wrapt", "cloudpickle")
        is_lent = name in ("_torchfix_entry", "torchfix", *needed)
        return PathFinder.find_spec(name, [_SITE]) if is_lent else None


def _boot() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    try:
        if sys.version_info >= (3, 6):
            if "torchfix" not in sys.modules and not PathFinder.find_spec("torchfix"):
                sys.meta_path.append(_Lender())
            __import__("_torchfix_entry").start_up()
    except ImportError:
        pass  # That environment has Meta's linter under our name.
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that we have shadowed
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_boot()
