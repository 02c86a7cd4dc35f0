"""The command, the start-up hook and the packages. Hooks only ever go into scratch environments."""

import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
from os.path import normcase
from pathlib import Path

import pytest

import torchfix

pytestmark = pytest.mark.once
ROOT = Path(__file__).resolve().parents[2]
# Another run of the tests may be writing to a `__pycache__` while we copy.
NOT_SOURCE = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
COMMAND = (sys.executable, "-m", "_torchfix_entry")
_DROPPED = ("PYTHONPATH", "TORCHFIX", "_TORCHFIX")
IS_ON = "import sys; print('torchfix' in sys.modules)"
# As format 1 stored them. Later releases must go on recognising these bytes.
STORED = {
    "torchfix-dataloader.pth": (
        "# torchfix-dataloader start-up hook, format 1. `torchfix-dataloader disable` removes it.\n"
        "import sys; exec(\"try:\\n    __import__('_torchfix_entry').start_up()\\n"
        'except ImportError:\\n    pass\\n")\n'
    ),
    "sitecustomize.py": (
        "# >>> torchfix-dataloader start-up hook, format 1. "
        "`torchfix-dataloader disable` removes it.\n"
        "try:\n    __import__('_torchfix_entry').start_up()\nexcept ImportError:\n    pass\n"
        "# <<< torchfix-dataloader\n"
    ),
}


def run(*command, status=0, cwd=ROOT.anchor, **env):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(_DROPPED)}
    done = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**clean, **env},
        cwd=str(cwd),
        universal_newlines=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


class Scratch:
    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python = folder / ("bin/python" if os.name == "posix" else "Scripts/python.exe")
        (self.site,) = folder.glob("[Ll]ib/**/site-packages")

    def command(self, *args, **options):
        return run(self.python, "-m", "_torchfix_entry", *args, **options)

    def start(self):
        return run(self.python, "-c", IS_ON)


@pytest.fixture
def env(tmp_path):
    scratch = Scratch(tmp_path / "env")
    shutil.copytree(str(ROOT / "torchfix"), str(scratch.site / "torchfix"), ignore=NOT_SOURCE)
    shutil.copy(str(ROOT / "_torchfix_entry.py"), str(scratch.site))
    if run(scratch.python, "-c", "import sys; print('sitecustomize' in sys.modules)") == "True\n":
        (scratch.site / "shadow.pth").write_text(  # Debian's Python has one of its own
            f"import sys; sys.path.insert(0, {str(scratch.site)!r})\n"
        )
        (scratch.site / "sitecustomize.py").touch()
    return scratch


@pytest.mark.parametrize("name, flags", [*zip(STORED, [(), ("--sitecustomize",)])])
def test_enable_and_disable_are_idempotent(env, name, flags):
    before, hook = sorted(env.site.glob("*.p*")), env.site / name
    assert env.start() == "False\n"
    for _ in range(2):
        assert normcase(hook) in normcase(env.command("enable", *flags))
        assert hook.read_text().lstrip() == STORED[name]
    assert env.start() == "True\n"
    assert [*map(Path, json.loads(env.command("status", "--json"))["hooks"])] == [hook]
    assert normcase(hook) in normcase(env.command("disable"))
    assert "Already" in env.command("disable")
    assert env.start() == "False\n" and sorted(env.site.glob("*.p*")) == before


@pytest.mark.parametrize("name", STORED)
def test_a_stored_hook_runs_is_recognised_and_outlives_an_uninstall(env, name):
    (env.site / name).write_text(STORED[name])
    assert env.start() == "True\n"
    assert normcase(env.site / name) in normcase(env.command("status"))
    shutil.rmtree(str(env.site / "torchfix"))
    (env.site / "_torchfix_entry.py").unlink()
    assert env.start() == "False\n"


@pytest.mark.parametrize("content", [b"print('theirs')", b"# caf\xc3\xa9\r\nprint('theirs')\r\n"])
def test_an_existing_sitecustomize_keeps_its_content_and_runs(env, content):
    theirs = env.site / "sitecustomize.py"
    theirs.write_bytes(content)
    env.command("enable", "--sitecustomize")
    assert env.start() == "theirs\nTrue\n"
    env.command("enable")  # changing the kind leaves one hook
    assert theirs.read_bytes() == content and env.start() == "theirs\nTrue\n"


def test_a_sitecustomize_outside_the_environment_is_left_alone(env, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('system')")
    assert ".pth file instead" in env.command("enable", "--sitecustomize", PYTHONPATH=str(tmp_path))
    assert (tmp_path / "sitecustomize.py").read_text() == "print('system')"
    assert run(env.python, "-c", IS_ON, PYTHONPATH=str(tmp_path)) == "system\nTrue\n"


@pytest.mark.posix("file modes")
def test_a_folder_that_cannot_be_written(env):
    command = [env.python, "-m", "_torchfix_entry", "enable"]
    if os.geteuid() == 0:  # root ignores permissions, until it gives that power up
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all", *command]
    before = sorted(env.site.iterdir())
    env.site.chmod(0o555)
    output = run(*command, status=1)
    env.site.chmod(0o755)
    assert f"cannot write to {env.site}" in output and "Traceback" not in output
    assert sorted(env.site.iterdir()) == before


def test_the_linter_of_the_same_name_is_noticed(env):
    env.command("enable")
    (env.site / "torchfix" / "__init__.py").write_text("")  # as installing it does
    output = env.start()
    assert output.count("Meta's linter") == 1 and output.endswith("False\n")
    assert "Meta's linter" in env.command("status").partition("name clash  ")[2]
    assert "cannot run the experiments" in env.command("doctor", status=1)
    env.command("disable")
    assert env.start() == "False\n"


def test_run_passes_arguments_and_status_and_serves_child_interpreters(env, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs', flush=True)")
    (tmp_path / "script.py").write_text(
        "import subprocess, sys\n"
        f"subprocess.call([sys.executable, '-c', {IS_ON!r}])\n"
        "print(__name__, sys.argv[1:])\nsys.exit(7)"
    )
    for target in ([tmp_path / "script.py"], ["-m", "script"]):
        output = env.command("run", *target, "--help", "a b", status=7, PYTHONPATH=str(tmp_path))
        assert output == "theirs\n" * 3 + "True\n__main__ ['--help', 'a b']\n"


def script(path, text, mode=0o755):
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.mark.posix("a shell")
def test_run_takes_any_executable_by_path(env, tmp_path):
    body = f'yes | head -1\nPYTHONPATH=/src:$PYTHONPATH "$1" -c "{IS_ON}"\nexit 3\n'
    script(tmp_path / "launch.sh", f"#!/bin/sh\n{body}")
    # With SIGPIPE still ignored, `yes` would complain.
    assert env.command("run", "./launch.sh", env.python, status=3, cwd=tmp_path) == "y\nTrue\n"
    assert env.command("run", "env/bin/python", "-c", IS_ON, cwd=tmp_path) == "True\n"


@pytest.mark.parametrize("name, first_line", [("a.py", "#!/bin/false"), ("a", "#!/no/python3")])
def test_run_gives_a_python_script_to_its_own_python(env, tmp_path, name, first_line):
    path = script(tmp_path / name, f"{first_line}\nimport sys; print(sys.executable)")
    assert env.command("run", path) == f"{env.python}\n"


@pytest.mark.posix("a first line that names an interpreter")
def test_run_serves_another_environment_and_its_commands(env, tmp_path):
    other = Scratch(tmp_path / "other")
    (env.site / "wrapt.py").touch()
    code = f"{IS_ON}; import wrapt; print(sys.executable)"
    command = script(other.python.with_name("train"), f"#!{other.python}\n{code}")
    assert env.command("run", command) == f"True\n{other.python}\n"


@pytest.mark.posix("a shell")
@pytest.mark.parametrize("text, mode", [("#!/bin/sh\n", 0o644), ("true\n", 0o755)])
def test_run_says_why_it_cannot_start_a_script(env, tmp_path, text, mode):
    path = script(tmp_path / "launch.sh", text, mode)
    (line,) = env.command("run", path, status=126).splitlines()
    assert line.startswith(f"torchfix-dataloader: cannot run {path}: ")


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_run_takes_a_batch_file_and_passes_a_crashs_status(env, tmp_path):
    script(tmp_path / "launch.bat", f'@%1 -c "{IS_ON}"\n@exit /b 3\n')
    assert env.command("run", tmp_path / "launch.bat", env.python, status=3) == "True\n"
    crash = "import ctypes; ctypes.windll.kernel32.ExitProcess(0xC0000005)"
    assert env.command("run", "-c", crash, status=0xC0000005) == ""


def test_run_passes_ctrl_c_and_leaves_no_orphan(execute):
    program = (
        "import os, time\n"
        "try:\n"
        "    print('worker', os.getpid(), flush=True)\n"
        "    while True: time.sleep(0.01)\n"  # A signal just before a long sleep would wait for it.
        "except KeyboardInterrupt: print('caught', flush=True); time.sleep(600)"
    )
    job = execute(*COMMAND, "run", "-c", program)
    job.wait_for("worker")
    job.signal_group(signal.SIGINT)
    job.wait_for("caught")
    assert job.status is None and not job.stderr
    os.kill(job.pid, signal.SIGTERM)
    job.workers_gone()


def test_a_path_that_the_outputs_encoding_cannot_spell(env):
    variables = {"PYTHONIOENCODING": "ascii", "TORCHFIX_LOG_FILE": "\u65e5\u5fd7"}
    assert "TORCHFIX_LOG_FILE" in env.command("status", **variables)


@pytest.mark.skipif(sys.platform == "linux", reason="needs a system without /proc")
def test_inspect_says_that_it_is_not_available(env):
    (line,) = env.command("inspect", os.getpid(), status=1).splitlines()
    assert "inspect is not available" in line


def test_version(env):
    assert env.command("--version") == f"torchfix-dataloader {torchfix.__version__}\n"
    assert json.loads(env.command("status", "--json"))["version"] == torchfix.__version__


@pytest.mark.posix("SIGTERM")
def test_run_passes_signals(execute):
    job = execute(*COMMAND, "run", "-c", "import time; print('ready', flush=True); time.sleep(600)")
    job.wait_for("ready")
    os.kill(job.pid, signal.SIGTERM)
    job.finish([-signal.SIGTERM])


def test_every_command_has_help(env):
    for name in ("run", "enable", "disable", "status", "doctor", "inspect"):
        assert f"usage: torchfix-dataloader {name}" in env.command(name, "--help")


@pytest.mark.posix("a pseudo-terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_follows_the_terminal_and_no_color(env, no_color):
    assert "\x1b[" not in env.command("status")
    screen, terminal = os.openpty()
    variables = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.call([str(env.python), *COMMAND[1:], "status"], stdout=terminal, env=variables)
    assert (b"\x1b[" in os.read(screen, 1 << 16)) == (not no_color)
    os.close(screen)
    os.close(terminal)


def test_doctor_fails_if_a_patched_experiment_does(execute):
    job = execute(*COMMAND, "doctor", "--json", TORCHFIX_DISABLE="shutdown")
    job.until(lambda: job.status is not None, "exit", 300)
    failed = [e["name"] for e in json.loads(job.stdout)["experiments"] if not e["patched"]["ok"]]
    assert job.status == 1 and "break" in failed and not {"resume", "sigterm"} & set(failed)


@pytest.mark.linux("a shell, and a kernel that passes all of the doctor's experiments")
def test_the_sdist_installs_outside_the_checkout_and_runs_doctor(tmp_path):
    source, scratch = tmp_path / "source", Scratch(tmp_path / "env")
    shutil.copytree(str(ROOT), str(source), ignore=NOT_SOURCE)
    run(sys.executable, "setup.py", "-q", "sdist", cwd=source)
    (scratch.site / "borrowed.pth").write_text("\n".join(site.getsitepackages()))  # torch and pip
    (sdist,) = (source / "dist").iterdir()
    run(scratch.python, "-m", "pip", "install", "--no-index", "--no-build-isolation", sdist)
    assert (scratch.site / "torchfix" / "py.typed").exists()
    assert not (scratch.site / "torch").exists()  # the pinned one was good enough
    assert scratch.start() == "False\n"
    launch = script(tmp_path / "launch.sh", f'#!/bin/sh\nPYTHONPATH=/src "$1" -c "{IS_ON}"')
    assert scratch.command("run", launch, scratch.python) == "True\n"
    report = run(scratch.python.with_name("torchfix-dataloader"), "doctor")
    assert re.search(r"Of (8|9), torchfix passes \1\.", report)
    assert re.search(r"`break` waits.* ok +differs", report)
    assert re.search(r"leaves time for a checkpoint +ok +FAIL", report)
