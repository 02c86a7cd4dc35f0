"""Apply the rows of the table, keep the originals, and put those back. The gate holds the lock."""

import os
import sys
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Callable, Dict, Iterator, List, Optional, Tuple

from .._base.layout import Layout, locate
from .._base.patch import Site
from . import table

_PACKAGE = __name__.partition(".")[0]
applied: List[Tuple[table.Row, Site, object]] = []  # each with its replacement, oldest first


def apply(when: str, layout: Layout, module: ModuleType) -> None:
    made = []
    for row, name in _rows(when, layout):
        place, _, dotted = name.rpartition(":")
        site = Site(layout, *locate(_module(place) if place else module, dotted))
        # torchdata shares some names with torch.
        if when == table.EACH or not any(r is row and s.owner is site.owner for r, s, _ in applied):
            made.append((row, site, _make(row, site)))
    # All are made before any is applied, so that a failure leaves nothing half patched.
    for row, site, ours in made:
        if ours is not None:
            applied.append((row, site, ours))
            setattr(site.owner, site.name, ours)


def undo() -> None:
    while applied:
        _, site, ours = applied.pop()
        # If someone has patched over us, ours stays under theirs and passes calls through.
        if vars(site.owner).get(site.name) is ours:
            if site.original is None:
                delattr(site.owner, site.name)
            else:
                setattr(site.owner, site.name, site.original)


def methods_for(layout: Layout, subclass: type) -> Dict[str, object]:
    """The iterator's rows, made for a subclass of the framework's class."""
    rows = (each for each in _rows(table.LOAD, layout) if each[0].name.startswith("{iterator}."))
    sites = ((row, Site(layout, subclass, name.partition(".")[2])) for row, name in rows)
    made = {site.name: _make(row, site) for row, site in sites}
    return {name: ours for name, ours in made.items() if ours is not None}


@lru_cache(maxsize=None)  # A program's tests may later take our modules out of `sys.modules`.
def maker(row: table.Row) -> Callable[[Site], object]:
    module, _, name = row.made_by.partition(":")
    make: Callable[[Site], object] = getattr(_module(f"{_PACKAGE}.{module}"), name)
    return make


def _rows(when: str, layout: Layout) -> Iterator[Tuple[table.Row, str]]:
    for row in table.ROWS:
        is_meant = layout.name.startswith(row.only) or row.only in (os.name, sys.platform)
        if row.when == when and is_meant:
            for name in row.name.split():
                parts = [_fill(part, layout) for part in name.split(".")]
                if all(parts):
                    yield row, ".".join(filter(None, parts))


def _fill(part: str, layout: Layout) -> Optional[str]:
    return getattr(layout, part.strip("{}")) if part.startswith("{") else part


def _make(row: table.Row, site: Site) -> object:
    is_there = hasattr(site.owner, site.name) or site.name.startswith("_torchfix")
    return maker(row)(site) if is_there else None


def _module(name: str) -> ModuleType:
    return sys.modules.get(name) or import_module(name)  # The latter can swallow a Ctrl-C.
