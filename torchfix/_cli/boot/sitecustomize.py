"""`torchfix-dataloader run` puts this folder on PYTHONPATH, which child interpreters inherit."""

import os
import sys


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        __import__("_torchfix_entry").start_up()
    except ImportError:
        pass  # an interpreter of another environment
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that we have shadowed
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_boot()
