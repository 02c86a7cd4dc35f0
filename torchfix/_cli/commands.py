"""The command line."""

import argparse
import io
import signal
import sys
from typing import List, Optional

from .._base import settings
from .._patching import VERSION
from . import hook, reports, run

_RUN_USAGE = "torchfix-dataloader run (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchfix-dataloader", description="Make PyTorch's DataLoader stop cleanly."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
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
    inspect = add("inspect", "Ask a running job where its loaders, workers and main thread are.")
    profile = add("profile", "Watch a running job, and say what holds its loaders back.")
    profile.add_argument("--seconds", default="10", metavar="N", help="how long (default: 10)")
    for command in (inspect, profile):
        text = "a rank, or its launcher (default: your only job)"
        command.add_argument("pid", nargs="?", metavar="PID", help=text)
    for command in (
        inspect,
        profile,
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
    # The encoding may lack a letter of a path, as a pipe's legacy code page does on Windows.
    sys.stdout = io.TextIOWrapper(
        sys.stdout.buffer, sys.stdout.encoding, "backslashreplace", line_buffering=True
    )
    try:
        if args.command == "status":
            return reports.status(args.json, clash)
        if args.command in ("inspect", "profile"):
            return _ask(args)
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
    try:
        return run.run(argv)
    except OSError as error:
        hint = "It must be executable, and a script's first line must name its interpreter."
        return _fail(f"cannot run {argv[0]}: {error.strerror}. {hint}", 126)


def _ask(args: argparse.Namespace) -> int:
    from . import inspection, ranks

    seconds = settings.parse_seconds(getattr(args, "seconds", "1"))
    if not seconds:
        return _fail(f"--seconds takes a time above 0, such as 30 or 2m, not {args.seconds!r}.", 2)
    if args.pid is not None and not args.pid.strip().isdecimal():
        return _fail(f"{args.pid!r} is not a process id. Leave it out to list your jobs.", 2)
    try:
        ranks.check_system(args.command)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
        pid = inspection.only_job() if args.pid is None else int(args.pid)
        if args.command == "inspect":
            inspection.inspect(pid, args.json)
        else:
            from . import profiling

            profiling.profile(pid, seconds, args.json)
    except ranks.CannotAsk as error:
        return _fail(str(error))
    return 0


def _fail(message: str, status: int = 1) -> int:
    print(f"torchfix-dataloader: {message}", file=sys.stderr)
    return status
