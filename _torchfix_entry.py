"""Where the start-up hook and the `torchfix-dataloader` command come in.

This lives outside the package because Meta's linter is also named `torchfix`. Installing that
overwrites our `__init__.py`, and both callers have to survive it and say so.
"""

import os
import sys

PACKAGE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "torchfix")
CLASH = (
    "torchfix/__init__.py is not ours: Meta's linter, also named torchfix, has likely replaced it. "
    "Run `pip uninstall torchfix`, and then install torchfix-dataloader again, "
    "with `--force-reinstall --no-deps`."
)
_started = False


def has_clash() -> bool:
    try:
        with open(os.path.join(PACKAGE, "__init__.py"), "rb") as file:
            return b"torchfix-dataloader" not in file.readline()
    except OSError:  # uninstalling the linter removes the file
        return True


def start_up() -> None:
    """Hooks that users have stored call this by name, so it must stay."""
    global _started
    if _started:  # a virtual environment runs each .pth file twice
        return
    _started = True
    if has_clash():
        sys.stderr.write(f"torchfix-dataloader is off. {CLASH}\n")
    else:
        __import__("torchfix")


def main() -> int:
    clash = CLASH if has_clash() else None
    if clash:  # reach our own modules without running their `__init__`
        sys.modules["torchfix"] = type(sys)("torchfix")
        sys.modules["torchfix"].__path__ = [PACKAGE]
    from torchfix._cli.commands import main

    return main(sys.argv[1:], clash)


if __name__ == "__main__":
    sys.exit(main())
