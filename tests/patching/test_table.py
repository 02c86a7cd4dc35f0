"""The table lists every name that is replaced, as found by comparing whole namespaces."""

import sys
from types import ModuleType

import torch
from support import ITERATOR, allow_pinning, job, queue_of, results, workers_of

import torchfix
from torchfix._base import stdlib
from torchfix._doctor.parts import Samples, loader
from torchfix._patching import table


def namespaces():
    """Each callable or module in the modules and classes that we could have reason to touch."""
    stdlib.missing()  # This imports the modules of multiprocessing.
    prefixes = ("multiprocessing", "torch.utils.data", "torch.multiprocessing", "threading")
    prefixes += ("torch.storage",)
    names = [name for name in sys.modules if name.startswith(prefixes)]
    owners = [sys.modules[name] for name in (*names, "os", "signal", "_signal", "sys", "torch._C")]
    owners += torch._storage_classes
    owners += [each for owner in owners for each in vars(owner).values() if isinstance(each, type)]
    return {
        (owner, name): value
        for owner in owners
        for name, value in list(vars(owner).items())
        if callable(value) or isinstance(value, (ModuleType, classmethod, staticmethod))
    }


def changed(before):
    now = namespaces()
    classes = {ITERATOR, *torch._storage_classes}
    is_new = [key for key in now if key not in before and key[0] in classes]
    return {*is_new, *(key for key in before if now.get(key) is not before[key])}


def listed(when):
    names = (name for row in table.ROWS if row.when == when for name in row.name.split())
    return {name.replace(":", ".").rpartition(".")[2] for name in names}


def test_each_row_names_code_that_exists():
    assert all(callable(table.maker(row)) for row in table.ROWS)


@job(start_method="fork")
def test_in_the_main_process():
    allow_pinning()
    torchfix.disable()
    list(loader(range(2), collate_fn=len))
    before = namespaces()
    torchfix.enable()
    list(loader(Samples(2), pin_memory=True))
    assert changed(before) == {(site.owner, site.name) for _, site, _ in table.applied}
    assert {row.when for row, _, _ in table.applied} == {table.IMPORT, table.LOAD, table.EACH}
    torchfix.disable()
    assert changed(before) == set()


@job(start_method="fork")
def test_in_a_worker():
    def changed_in_a_worker():
        before = namespaces()
        return results(lambda index: {name for _, name in changed(before)})[0]

    list(loader(Samples(1)))
    ours = changed_in_a_worker()
    torchfix.disable()
    assert {"signal", "_new_shared"} < ours - changed_in_a_worker() <= listed(table.WORKER)


@job(start_method="fork")
def test_on_the_objects_that_an_iterator_makes():
    batches = iter(loader(Samples()))
    process, queue = workers_of(batches)[0], queue_of(batches)
    attributes = {name.lstrip("_"): value for name, value in vars(batches).items()}
    event = attributes.get("workers_done_event") or attributes["done_event"]
    objects = (process, process._popen, queue, queue._reader, event, *attributes["index_queues"])
    overridden = {name for each in objects for name in vars(each) if hasattr(type(each), name)}
    public = {name for name in overridden if not name.startswith("_")}
    # `start` goes when it is called, and only a daemonic process has its `_config` replaced.
    assert public == listed(table.INSTANCE) - {"start", "_config"}
