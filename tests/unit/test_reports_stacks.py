"""Reading what faulthandler writes."""

import faulthandler
import sys
import tempfile
import threading
import time
import weakref

from torchfix._base import stacks
from torchfix._reports import probes, texts

OURS = probes.__file__
DUMP = f"""Current thread 0x02 (most recent call first):
  File "helper.py", line 9 in crashes

Thread 0x01 (most recent call first):
  File "d\\xe9j\\u0101.py", line 3 in __getitem__
  File "{OURS}", line 5 in __iter__
  File "worker.py", line 2 in _worker_loop
  File "{OURS}", line 7 in _run_loop
  File "train.py", line 1 in <module>
"""


def test_the_oldest_thread_without_our_frames_or_those_from_before_the_fork():
    assert probes.parse_stack(DUMP) == (
        ("worker.py", 2, "_worker_loop"),
        ("déjā.py", 3, "__getitem__"),
    )


def test_after_a_crash_the_thread_that_crashed():
    assert probes.parse_stack(DUMP, has_crashed=True) == (("helper.py", 9, "crashes"),)


def test_no_dump_is_no_stack():
    assert probes.parse_stack("") == probes.parse_stack("Thread 0x01 (most rec") == ()


def test_this_pythons_own_format():
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        stack = probes.parse_stack(file.read(), has_crashed=True)
    assert texts.render_stack(stack, limit=1)[::2] == [
        f"    ({len(stack) - 1} outer frames left out)",
        "      faulthandler.dump_traceback(file)",
    ]


def test_of_over_a_hundred_threads_none_is_taken_for_the_oldest():
    assert not probes.is_truncated(DUMP + "  ...\n")  # That stands for deep frames.
    assert probes.is_truncated(DUMP + "\n...\n") and probes.parse_stack(DUMP + "\n...\n") == ()


def test_a_threads_own_dump_has_that_format_and_the_latest_counts():
    code = compile("stacks.dump(stacks.snapshot(threading.get_ident()))", "d\xe9j\u0101.py", "eval")
    dump = eval(code, {"stacks": stacks, "threading": threading}).decode("ascii")
    assert probes.parse_stack(DUMP + dump)[-1] == ("déjā.py", 1, "<module>")


def test_a_debugger_counts_only_while_it_has_stopped():
    assert texts.in_debugger((("/lib/pdb.py", 1, "interaction"),))
    assert not texts.in_debugger((("/lib/bdb.py", 1, "run"), ("train.py", 1, "interaction")))


def test_taking_a_stack_never_keeps_a_functions_variables_after_its_return():
    def works():
        item = set()
        for _ in range(200):
            pass
        return weakref.ref(item)

    def samples():
        for _ in range(3000):
            stacks.dump(stacks.snapshot(main))
            time.sleep(0)

    main, interval, kept = threading.get_ident(), sys.getswitchinterval(), 0
    sampler = threading.Thread(target=samples)
    sys.setswitchinterval(1e-6)
    try:
        sampler.start()
        while sampler.is_alive():
            kept += works()() is not None
    finally:
        sys.setswitchinterval(interval)
    assert not kept
