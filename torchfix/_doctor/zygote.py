"""The start of a job, and a process that imports torch once and forks jobs, to save seconds."""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from typing import Dict, Sequence

from .._base.protocols import TypedDict


class Order(TypedDict):
    module: str
    function: str
    args: Sequence[object]
    start_method: str
    folder: str
    env: Dict[str, str]


def serve(*preload: str) -> None:
    for name in preload:
        importlib.import_module(name)
    if hasattr(gc, "freeze"):
        gc.freeze()  # Otherwise each job's exit would spend half a second collecting torch.
    print("ready", flush=True)
    for line in iter(sys.stdin.readline, ""):
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if os.fork() == 0:
            order: Order = json.loads(line)
            if os.fork() == 0:
                _detach(order["folder"])
                return run(line)  # It goes on through the interpreter's ordinary exit.
            status = os.wait()[1]
            with suppress(OSError), open(os.path.join(order["folder"], "out"), "a") as out:
                print("\nstatus", os.WEXITSTATUS(status) or -os.WTERMSIG(status), file=out)
            os._exit(0)
    os._exit(0)


def _detach(folder: str) -> None:
    os.setsid()
    os.chdir(folder)
    for number, name in enumerate((os.devnull, "out", "err")):
        with open(name, "ab" if number else "rb") as file:
            os.dup2(file.fileno(), number)


def run(text: str) -> None:
    order: Order = json.loads(text)
    os.write(1, f"main {os.getpid()}\n".encode())
    os.environ.update(order["env"])
    importlib.import_module("tempfile").tempdir = None  # type: ignore[attr-defined]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    importlib.import_module("torchfix").enable()
    if order["start_method"]:
        multiprocessing.set_start_method(order["start_method"], True)
    # This module is the job's script, which the fork server of Python 3.14 would import.
    multiprocessing.set_forkserver_preload([order["module"]])
    getattr(importlib.import_module(order["module"]), order["function"])(*order["args"])
