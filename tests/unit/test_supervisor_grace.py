"""How long workers get after a loop is left."""

from types import SimpleNamespace

import pytest

from torchfix._group.lifecycle import Lifecycle
from torchfix._supervisor.escalation import Escalation

ENDLESS = float("inf")


@pytest.mark.parametrize(
    "stock_gives, setting, stall, event, expected",
    [
        (15, None, 300, None, 15),
        (ENDLESS, None, 300, None, 300),
        (ENDLESS, None, 1, None, 15),
        (ENDLESS, None, 0, None, ENDLESS),
        (ENDLESS, 2, 300, None, 2),
        (15, None, 300, Lifecycle.exit, 5),
        (15, 60, 300, Lifecycle.exit, 60),
        (15, None, 300, Lifecycle.hear_sigterm, 5),
        (15, 60, 300, Lifecycle.preempt, 0),
    ],
)
def test_with_three_busy_workers(stock_gives, setting, stall, event, expected):
    lifecycle, layout = Lifecycle(), SimpleNamespace(stop_seconds={3: stock_gives}.get)
    lifecycle.stop(frozenset([0, 1, 5]))
    if event:
        event(lifecycle)
    config = SimpleNamespace(layout=layout, grace=setting, stall=stall)
    assert Escalation(SimpleNamespace(config=config, lifecycle=lifecycle))._grace() == expected
