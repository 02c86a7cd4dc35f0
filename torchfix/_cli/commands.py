"""The command line."""

import argparse
import os
import shutil
import sys
from typing import List, Optional

from . import hook, reports

_RUN_USAGE = "torchfix-dataloader run (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchfix-dataloader", description="Make PyTorch's DataLoader stop cleanly."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, text: str, usage: Optional[str] = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, usage=usage)

    add("run", "Run a program with the fixes on, in its child interpreters too.", _RUN_USAGE)
    add("enable", "Turn the fixes on for every Python of this environment.").add_argument(
        "--sitecustomize",
        action="store_true",
        help="as a marked block in sitecustomize.py, and not as a .pth file",
    )
    add("disable", "Remove the start-up hook that `enable` added.")
    for command in (
        add("status", "Show torch, its layout, each fix, the settings and the start-up hook."),
        add("doctor", "Stop real loaders on this torch, stock beside patched. Takes a minute."),
    ):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(argv: List[str], clash: Optional[str]) -> int:
    parser = _parser()
    if argv[:1] == ["run"] and argv[1:2] not in (["-h"], ["--help"]):
        return _fail(clash) if clash else _run(argv[2:] if argv[1:2] == ["--"] else argv[1:])
    args = parser.parse_args(argv)
    try:
        if args.command == "status":
            return reports.status(args.json, clash)
        if args.command == "doctor":
            return reports.doctor(args.json, clash)
        if args.command == "enable":
            return _fail(clash) if clash else _enable(args.sitecustomize)
        if args.command == "disable":
            print(*hook.disable(), sep="\n")
            return 0
    except hook.HookError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    parser.print_help(sys.stderr)
    return 2


def _enable(sitecustomize: bool) -> int:
    foreign = sitecustomize and hook.foreign_sitecustomize()
    if foreign:
        print(f"Python runs {foreign}, which is not this environment's. Using a .pth file instead.")
    print(*hook.enable(sitecustomize), sep="\n")
    return 0


def _run(argv: List[str]) -> int:
    if not argv:
        return _fail(f"nothing to run. Usage: {_RUN_USAGE}", 2)
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    is_command = not argv[0].startswith("-") and not os.path.exists(argv[0])
    beside_python = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    program = is_command and shutil.which(argv[0], path=beside_python)
    command = [program, *argv[1:]] if program else [sys.executable, *argv]
    if os.name != "posix":  # there, exec returns to the shell before the program has ended
        import signal
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command)
    os.execv(command[0], command)  # the program takes our pid, so signals and its status pass


def _fail(message: str, status: int = 1) -> int:
    print(f"torchfix-dataloader: {message}", file=sys.stderr)
    return status
