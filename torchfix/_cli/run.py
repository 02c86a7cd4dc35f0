"""The `run` command."""

import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from typing import List

from .._base import system

_PYTHON_FILES = (".py", ".pyw", ".pyc", ".pyz", ".zip")


def run(argv: List[str]) -> int:
    """Raises OSError if the program cannot be started."""
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    os.environ["_TORCHFIX_RUN"] = str(sys.version_info[1])  # for boot/, and for _torchfix_run.pth
    return system.become(_command(argv))


def _command(argv: List[str]) -> List[str]:
    name = argv[0]
    if os.path.exists(name):
        return [sys.executable, *argv] if _is_for_our_python(name) else argv
    folders = os.path.dirname(sys.executable), sysconfig.get_path("scripts")  # two on Windows
    beside_python = os.pathsep.join([*folders, os.environ.get("PATH", "")])
    program = not name.startswith("-") and shutil.which(name, path=beside_python)
    return [program, *argv[1:]] if program else [sys.executable, *argv]


def _is_for_our_python(path: str) -> bool:
    """A Python script is, whatever its first line says, unless it is an environment's command."""
    if path.lower().endswith(_PYTHON_FILES) or not os.path.isfile(path):
        return True
    head = b"\0"  # Only a binary can be executed without being read.
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(256)
    if not head.startswith(b"#!"):
        is_shell = path.lower().endswith((".sh", ".bat", ".cmd"))
        return not is_shell and (b"\0" not in head or head.startswith(b"PK"))
    line = os.fsdecode(head[2:].partition(b"\n")[0]).strip()
    is_beside = os.path.dirname(line.partition(" ")[0]) == os.path.dirname(os.path.abspath(path))
    return "python" in line and not is_beside
