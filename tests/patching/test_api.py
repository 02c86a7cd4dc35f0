"""Promise 12, and the four functions."""

import json
import os
import sys
import warnings

import pytest
import torch
from support import (
    FREEZES,
    ITERATOR,
    LONG,
    LONG_GRACE,
    all_gone,
    allow_pinning,
    ctrl_c,
    indices,
    job,
    persistent,
    posix,
    take,
)

import torchfix
from torchfix._doctor.parts import Samples, loader
from torchfix._patching import table

CHECK = """
from torch.utils.data import DataLoader
assert torchfix.status()["frameworks"]["torch"]["on"]
assert hasattr(iter(DataLoader([1], num_workers=1, collate_fn=list)), "_torchfix")
"""


@pytest.mark.parametrize(
    "code",
    [
        "import torchfix, sys; assert 'torch' not in sys.modules",
        pytest.param("import torch, torchfix", marks=pytest.mark.once),
        pytest.param(
            "import importlib, torchfix, torch; importlib.reload(torchfix); torchfix.enable()",
            marks=pytest.mark.once,
        ),
        pytest.param(
            "import threading; t = threading.Thread(target=__import__, args=['torchfix']);"
            "t.start(); import torch; t.join(); import torchfix",
            marks=pytest.mark.once,
        ),
    ],
    ids=["before", "after", "twice", "thread"],
)
def test_import_order(execute, code):
    method = "fork" if os.name == "posix" else "spawn"
    job = execute(sys.executable, "-c", code + CHECK, TORCHFIX_START_METHOD=method, **LONG_GRACE)
    job.finish(limit=LONG)
    assert "torchfix" not in job.stderr


def test_without_torch_it_loads_next_to_nothing(execute):
    code = (
        "import os, sys; before = set(sys.modules); import torchfix;"
        "print('new', *sorted(set(sys.modules) - before));"
        "torchfix.release(); print('why', torchfix.status()['fixes']['worker']['reason'])"
    )
    job = execute(sys.executable, "-S", "-c", code)
    job.finish()
    assert job.said("new") == ["torchfix torchfix._patching"]
    assert job.said("why") == ["torch is not imported yet"]


@job
def test_disable_undoes_every_patch_and_running_iterators_finish_as_they_began():
    torchfix.disable()
    stock_class = dict(vars(ITERATOR))
    torchfix.enable()
    batches = iter(loader(Samples(12)))
    seen, applied = take(batches, 2), list(table.applied)
    torchfix.disable()
    torchfix.disable()
    assert not any(vars(site.owner).get(site.name) is ours for _, site, ours in applied)
    assert dict(vars(ITERATOR)) == stock_class
    assert not torchfix.status()["enabled"]
    ctrl_c()
    assert seen + indices(batches) == list(range(12))
    all_gone()
    stock = iter(loader(Samples(4)))
    assert "_torchfix" not in vars(stock)
    torchfix.enable()
    torchfix.enable()
    assert indices(stock) == indices(loader(Samples(4))) == [0, 1, 2, 3]
    assert [row for row, _, _ in table.applied] == [row for row, _, _ in applied]


@persistent
@job
def test_a_released_persistent_loader_starts_stock_workers_after_disable():
    allow_pinning()
    batches = loader(Samples(4), persistent_workers=True, pin_memory=True)
    assert indices(batches) == [0, 1, 2, 3]
    torchfix.release()
    torchfix.disable()
    iterator = iter(batches)
    assert (type(iterator), indices(iterator)) == (ITERATOR, [0, 1, 2, 3])
    iterator._shutdown_workers()


@job(TORCHFIX_DISABLE="Pin-Loop, worker")
def test_status_says_why_a_fix_is_off():
    status = json.loads(json.dumps(torchfix.status()))
    assert status["frameworks"]["torch"]["version"] == str(torch.__version__)
    off = {name: fix["reason"] for name, fix in status["fixes"].items() if not fix["on"]}
    if sys.platform != "linux":
        assert off.pop("shared_memory").startswith("it needs Linux")
        assert off.pop("file_positions")
    if os.name != "posix":
        assert "never forked" in off.pop("inherited_garbage")
    elif not FREEZES:
        assert "gc.freeze" in off.pop("inherited_garbage")
    assert off == dict.fromkeys(["pin_loop", "worker"], "TORCHFIX_DISABLE names it")


@posix("torch's handler for SIGCHLD")
@job(TORCHFIX_DISABLE="dead_worker")
def test_torchs_own_watch_ends_with_the_workers():
    batches = iter(loader(Samples()))
    key = id(batches)  # the next iterator may get the same one
    del batches
    with pytest.raises(ValueError):
        torch._C._remove_worker_pids(key)


@job
@pytest.mark.parametrize("change", ["version", "layout", "wrapt"])
def test_an_unknown_torch(change):
    torchfix.disable()
    torch.__version__ = "9.1.0"
    if change == "layout":
        original = ITERATOR.__init__
        ITERATOR.__init__ = lambda self, source: original(self, source)
    elif change == "wrapt":
        sys.modules["wrapt"] = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torchfix.enable()
            assert indices(loader(Samples(3))) == [0, 1, 2]
    torch.multiprocessing.reductions.shared_cache.clear()  # or stock 1.11 is noisy at exit
    told = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    state = torchfix.status()["frameworks"]["torch"]
    if change == "version":
        assert state["on"] and not told
    else:
        assert (
            not state["on"] and ("no layout" if change == "layout" else "wrapt") in state["reason"]
        )
        assert told == [f"torch 9.1.0 keeps its stock DataLoader: {state['reason']}"]


def test_a_warning_of_ours_does_not_end_a_program_under_w_error(execute):
    job = execute(sys.executable, "-Werror", "-c", "import torchfix", TORCHFIX_GRACE_SECONDS="x")
    job.finish()
    assert job.stderr.count("TORCHFIX_GRACE_SECONDS") == 1


@pytest.mark.once
def test_the_status_does_not_call_an_imported_torch_not_imported(execute):
    code = (
        "import sys, types, torchfix; sys.modules['torch'] = types.ModuleType('torch');"
        "facts = torchfix.status();"  # As after `import torch` on 1.0, which leaves out the loader.
        "print('why', facts['frameworks']['torch']['reason'], end=' | ');"
        "print(facts['fixes']['worker']['reason'])"
    )
    reasons = "its DataLoader is not imported yet | torch.utils.data is not imported yet"
    assert execute(sys.executable, "-c", code).wait_for("why") == reasons
