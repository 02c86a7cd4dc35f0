"""A Windows CPython with Windows wheels, run by Wine 8 or later. Building it needs micromamba."""

import mmap
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from typing import Dict, List, Sequence

ROOT = Path(__file__).resolve().parents[1]
# pip would judge each package's markers for Linux and fetch CUDA, so what they need is listed here.
_NEEDED = (
    "typing_extensions sympy mpmath filelock networkx jinja2 markupsafe fsspec "
    "colorama exceptiongroup iniconfig packaging pluggy pygments tomli"
).split()
_RUNTIMES = "ucrtbase,concrt140,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1"


def _windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def _align_sections(library: Path) -> None:
    """Wine maps a section only if it begins on a page of the file. It reads any other into each
    process, and with torch's libraries 64 workers would then not fit into 24 GB."""
    image = library.read_bytes()
    (header,) = struct.unpack_from("<I", image, 0x3C)
    count, optional = struct.unpack_from("<H12xH", image, header + 6)
    table = header + 24 + optional
    aligned = bytearray(image[: table + 40 * count])
    for entry in range(table, table + 40 * count, 40):
        size, start = struct.unpack_from("<II", image, entry + 16)
        if size:
            aligned += bytes(-len(aligned) % mmap.PAGESIZE)
            struct.pack_into("<I", aligned, entry + 20, len(aligned))
            aligned += image[start : start + size]
    library.write_bytes(aligned)


class Wine:
    def __init__(self, folder: Path) -> None:
        self._folder, self._home = folder, folder / "python"

    def build(self, python: str, packages: Sequence[str]) -> None:
        stamp, wanted = self._folder / "built", " ".join([python, *packages, *_NEEDED])
        if stamp.exists() and stamp.read_text() == wanted:
            return
        for program in ("wine", "setarch", "micromamba"):
            if not shutil.which(program):
                sys.exit(f"This row needs `{program}` on PATH.")
        shutil.rmtree(self._folder, ignore_errors=True)
        conda = ["micromamba", "create", "-qy", "--platform", "win-64", "--override-channels"]
        conda += ["-c", "conda-forge", "-r", str(self._folder / "conda"), "-p", str(self._home)]
        subprocess.run([*conda, f"python={python}"], check=True)
        shutil.rmtree(self._folder / "conda")
        # micromamba puts pure packages into lib/, which Wine would take for Lib/.
        shutil.rmtree(self._home / "lib", ignore_errors=True)
        (self._home / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)  # `platform` crashes in it.
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        pip += ["--platform=win_amd64", f"--python-version={python}", "--only-binary=:all:"]
        site = self._home / "Lib" / "site-packages"
        subprocess.run([*pip, f"--target={site}", *packages, *_NEEDED], check=True)
        for library in site.rglob("*.dll"):
            _align_sections(library)
        # Wine 8 lacks this call, and `shutil` copies by hand where Python lacks it.
        (site / "wine.pth").write_text("import _winapi; vars(_winapi).pop('CopyFile2', None)\n")
        for command in (["wineboot", "--init"], ["winecfg", "-v", "win10"]):
            self._start(command, subprocess.DEVNULL).wait()
        stamp.write_text(wanted)

    def call(self, *args: str) -> int:
        """Run python.exe in the checkout, and show its output."""
        with self._start([str(self._home / "python.exe"), *args], subprocess.PIPE) as process:
            for chunk in iter(process.stdout.read1, b""):
                os.write(1, chunk)
        return process.returncode

    def output(self, *args: str) -> bytes:
        """Only stdout, because Wine's server can list its leaked objects on stderr as it ends."""
        command = [str(self._home / "python.exe"), *args]
        return self._start(command, subprocess.PIPE, subprocess.PIPE).communicate()[0]

    def stop(self) -> None:
        """End every process of this Wine."""
        subprocess.run(["wineserver", "--kill"], env=self._environment())

    def _start(
        self, command: List[str], output: int, errors: int = subprocess.STDOUT
    ) -> "subprocess.Popen[bytes]":
        # Python under Wine cannot start with a host's file or terminal as a standard stream.
        return subprocess.Popen(
            # Linux can put a randomized heap on the fixed address of Windows' shared page. Wine 8
            # then cannot start that process, and `CreateProcess` fails with an "Internal error".
            ["setarch", "--addr-no-randomize", "wine", *command],
            env=self._environment(),
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )

    def _environment(self) -> Dict[str, str]:
        return {
            **os.environ,
            "WINEPREFIX": str(self._folder / "prefix"),
            "WINEDEBUG": "-all",
            # Mono and Gecko would prompt, and the mount manager slows each import down. After a
            # crash the debugger would start a desktop, which outlives the job.
            # torch aborts with Wine's own C and C++ runtimes.
            "WINEDLLOVERRIDES": f"mscoree,mshtml,mountmgr.sys,winedbg.exe=;{_RUNTIMES}=n,b",
            "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks for NUMA facts that Wine 8 lacks.
            "PYTHONPATH": _windows_path(ROOT),
        }
