"""One adapter for each layout: the only code that knows a framework's private names.

Runs on the thread that imports a framework. `_contract.py` says what an adapter has to state.
"""

import sys
from types import GeneratorType, ModuleType
from typing import Sequence, Tuple

from .._contract import Layout

# Each layout's first and last release. `./dev generate` copies them from compat_matrix.yaml,
# because loading YAML would take 40 ms.
LAYOUTS = {
    "torch-0.4": ("0.4", "0.4"),
    "torch-1.0": ("1.0", "1.0"),
    "torch-1.1": ("1.1", "1.1"),
    "torch-1.2": ("1.2", "1.2"),
    "torch-1.3": ("1.3", "2.16"),
    "torchdata-0.11": ("0.11", "0.11"),
    "mxnet-1.3": ("1.3", "1.3"),
    "mxnet-1.4": ("1.4", "1.5"),
    "mxnet-1.6": ("1.6", "1.9"),
}


# By module, the classes of loaders and iterators, in any release.
_CLASSES = {
    "torch.utils.data.dataloader": ("DataLoader", "_DataLoaderIter", "_BaseDataLoaderIter"),
    "mxnet.gluon.data.dataloader": ("DataLoader", "_MultiWorkerIter"),
}


class UnknownLayout(Exception):
    pass


def release_of(version: str) -> Tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def loader_or_iterator(thing: object) -> object:
    """What this argument of `release` stands for, or None if it is neither."""
    # MXNet 1.9's `__iter__` is a generator, and so are Accelerate's and many a subclass's.
    if isinstance(thing, GeneratorType) and thing.gi_frame is not None:
        thing = thing.gi_frame.f_locals.get("self")
    kinds = (getattr(sys.modules.get(m), n, None) for m, names in _CLASSES.items() for n in names)
    return thing if isinstance(thing, tuple(k for k in kinds if isinstance(k, type))) else None


def choose(framework: str, version: str, module: ModuleType) -> Layout:
    """The layout that this version should have, or else any other that the module fits."""
    family = __import__(framework, globals(), fromlist=["ADAPTERS"], level=1)
    adapters: Sequence[Layout] = family.ADAPTERS
    release = release_of(version)

    def distance(adapter: Layout) -> Tuple[bool, bool]:
        first, last = map(release_of, LAYOUTS[adapter.name])
        return release < first, release > last

    candidates = sorted(reversed(adapters), key=distance)  # noqa: C414 - Ties go to the newer.
    for adapter in candidates:
        if adapter.mismatch(module) is None:
            return adapter
    expected = candidates[0]
    raise UnknownLayout(
        f"its internals match no layout that torchfix knows "
        f"(against {expected.name}, {expected.mismatch(module)})"
    )
