"""Reading what faulthandler writes."""

import faulthandler
import tempfile

from torchfix._reports import stacks

OURS = stacks.__file__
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
    assert stacks.parse(DUMP) == (("worker.py", 2, "_worker_loop"), ("déjā.py", 3, "__getitem__"))


def test_after_a_crash_the_thread_that_crashed():
    assert stacks.parse(DUMP, has_crashed=True) == (("helper.py", 9, "crashes"),)


def test_no_dump_is_no_stack():
    assert stacks.parse("") == stacks.parse("Thread 0x01 (most rec") == ()


def test_this_pythons_own_format():
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        stack = stacks.parse(file.read(), has_crashed=True)
    assert stacks.render(stack, limit=1)[::2] == [
        f"    ({len(stack) - 1} outer frames left out)",
        "      faulthandler.dump_traceback(file)",
    ]


def test_a_debugger_counts_only_while_it_has_stopped():
    assert stacks.in_debugger((("/lib/pdb.py", 1, "interaction"),))
    assert not stacks.in_debugger((("/lib/bdb.py", 1, "run"), ("train.py", 1, "interaction")))
