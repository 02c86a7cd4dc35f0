import pytest

from torchfix._base import clock
from torchfix._reports import log


@pytest.fixture
def now(monkeypatch):
    """Our clock shows this list's one item."""
    now = [1000.0]
    monkeypatch.setattr(clock, "now", lambda: now[0])
    return now


@pytest.fixture
def events(monkeypatch):
    """The name and the keys of each event."""
    events = []
    monkeypatch.setattr(log, "emit", lambda event, text, **keys: events.append((event, keys)))
    return events


@pytest.fixture
def new_group():
    from fakes import new_group

    groups = []
    yield lambda *args, **options: groups.append(new_group(*args, **options)) or groups[-1]
    for group in groups:
        for endpoint in group.endpoints:
            endpoint.close()
        group.close()
