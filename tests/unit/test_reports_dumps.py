"""When faulthandler may read another process's frames."""

import pytest

from torchfix._reports.probes import stands_still

MAIN, HELPER, OTHER = 1, 2, 3
BEFORE = {MAIN: (0, 0), HELPER: (0, 0), OTHER: (0, 0)}  # sleeps, and ticks of CPU time


@pytest.mark.parametrize(
    "changes, expected",
    [
        pytest.param({HELPER: (12, 0)}, True, id="native code sleeps with the GIL"),
        pytest.param({HELPER: (12, 1), MAIN: (0, 6)}, True, id="native code computes with it"),
        pytest.param({HELPER: (12, 0), OTHER: (12, 0)}, True, id="another thread wants it too"),
        pytest.param({HELPER: (12, 0), MAIN: (6, 3), OTHER: (6, 3)}, False, id="two take turns"),
        pytest.param({HELPER: (1, 0), MAIN: (0, 6)}, False, id="the helper has not asked for it"),
        pytest.param({HELPER: (12, 0), 4: (0, 0)}, False, id="a thread has started"),
    ],
)
def test_frames_stand_still_only_while_one_thread_keeps_the_gil(changes, expected):
    assert stands_still(BEFORE, {**BEFORE, **changes}, HELPER) == expected
