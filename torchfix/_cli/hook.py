"""Add and remove the start-up hook.

The hook is a stored format, which every later release must recognise: the .pth file by its name,
and the block by the start of its first and last lines.
"""

import os
import re
import shutil
import sys
import sysconfig
import tempfile
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import List, Optional

_CALL = "try:\n    __import__('_torchfix_entry').start_up()\nexcept ImportError:\n    pass\n"
_TITLE = "torchfix-dataloader start-up hook, format 1. `torchfix-dataloader disable` removes it."
PTH = f"# {_TITLE}\nimport sys; exec({_CALL!r})\n".encode()
BLOCK = f"# >>> {_TITLE}\n{_CALL}# <<< torchfix-dataloader\n".encode()
# The newline before the block is ours too. It is there only if the file was there before us.
_BLOCK = re.compile(
    rb"(\A|\r?\n)# >>> torchfix-dataloader .*?^# <<< torchfix-dataloader[^\n]*\n?", re.S | re.M
)


class HookError(Exception):
    pass


def installed() -> List[Path]:
    """The files that hold a hook."""
    blocks = {_own_sitecustomize(), _folder() / "sitecustomize.py"}
    found = [path for path in blocks if path and _BLOCK.search(_read(path) or b"")]
    return [path for path in [_pth()] if path.exists()] + sorted(found)


def foreign_sitecustomize() -> Optional[Path]:
    """A `sitecustomize` that is not this environment's to edit, such as Debian's under a venv.

    Python runs only one, so ours beside it would either not run or stop it from running.
    """
    spec = PathFinder.find_spec("sitecustomize")
    if spec is None or not spec.has_location or not spec.origin:
        return None
    path = Path(os.path.abspath(spec.origin))
    ours = path.suffix == ".py" and {Path(sys.prefix), _folder()} & {*path.parents}
    return None if ours else path


def enable(sitecustomize: bool) -> List[str]:
    """Leave exactly one hook, of the kind asked for. Returns a line of news for each file."""
    wanted = (sitecustomize and _own_sitecustomize()) or _pth()
    before = installed()
    if wanted in before and (wanted != _pth() or _read(wanted)):
        lines = [f"Already enabled by {wanted}"]
    else:
        old = _read(wanted)
        block = BLOCK if old is None else old + b"\n" + BLOCK
        _replace(wanted, PTH if wanted == _pth() else block)
        lines = [f"Enabled: wrote {wanted}"]
    return lines + [_remove(path) for path in before if path != wanted]


def disable() -> List[str]:
    return [_remove(path) for path in installed()] or [f"Already disabled: no hook in {_folder()}"]


def _remove(path: Path) -> str:
    content = _read(path) or b""
    match = _BLOCK.search(content)
    if path == _pth() or match is None or (match.group() == content and not match.group(1)):
        _replace(path, None)
        return f"Removed {path}"
    head, tail = content[: match.start()], content[match.end() :]
    joint = b"\n" if head and tail and not head.endswith(b"\n") else b""
    _replace(path, head + joint + tail)
    return f"Removed the hook from {path}"


def _folder() -> Path:
    import site

    home = Path(__file__).resolve().parents[2]
    # Beside the package, if Python reads .pth files there: that may be the user's own site.
    sites = [*getattr(site, "getsitepackages", list)(), getattr(site, "USER_SITE", None)]
    in_venv = sys.prefix != sys.base_prefix
    for folder in filter(None, sites):
        if not in_venv and Path(folder).resolve() == home:
            return Path(folder)
    return Path(sysconfig.get_paths()["purelib"])


def _pth() -> Path:
    return _folder() / "torchfix-dataloader.pth"


def _own_sitecustomize() -> Optional[Path]:
    if foreign_sitecustomize():
        return None
    spec = PathFinder.find_spec("sitecustomize")
    found = spec and spec.has_location and spec.origin
    return Path(os.path.abspath(found)) if found else _folder() / "sitecustomize.py"


def _read(path: Path) -> Optional[bytes]:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise HookError(f"cannot read {path}: {error.strerror}.") from None


def _replace(path: Path, content: Optional[bytes]) -> None:
    """Atomically, because any Python that starts meanwhile will read this file."""
    temporary, real = None, os.path.realpath(str(path))  # Debian's is a link into /etc
    try:
        if content is None:
            return path.unlink()
        # Under Wine a name with a leading dot would leave it hidden, and Python skips such a .pth.
        descriptor, temporary = tempfile.mkstemp(prefix="torchfix", dir=os.path.dirname(real))
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.chmod(temporary, 0o644)
        if os.path.exists(real):
            shutil.copymode(real, temporary)
        os.replace(temporary, real)
    except OSError as error:
        if temporary:
            with suppress(OSError):
                os.unlink(temporary)
        raise HookError(
            f"cannot write to {os.path.dirname(real)}: {error.strerror}. {path.name} is unchanged. "
            "Use an environment of your own, or `torchfix-dataloader run`."
        ) from None
