"""Times the call that is under way, at no cost to that call. A pause does not count."""

from typing import Callable, Optional

from .._base import clock
from .._group.group import Call

_DEADLOCK_CHECK = 4.0  # the seconds between looks for a deadlock, until a call has had a report


class StallClock:
    def __init__(
        self, threshold: float, is_paused: Callable[[Call], bool], has_deadlock: Callable[[], bool]
    ) -> None:
        self._threshold, self._is_paused = threshold, is_paused
        self._has_deadlock = has_deadlock
        self._call: Optional[Call] = None
        self._looked_at = clock.now()
        self._waited = self._due = self._check_due = 0.0

    def interval(self) -> float:
        """The longest time until the next `look`."""
        return min(self._threshold / 4 or 30, 1 if self._call and self._threshold else 30)

    def look(self, call: Optional[Call], report: Callable[[Call, float], None]) -> None:
        """Report at the threshold, and again each time that the wait has doubled. Waiting will
        not end a deadlock, so one of those is reported as soon as it is found."""
        now = clock.now()
        # A look that comes much too late means that the whole job was stopped, as by Ctrl-Z.
        has_overslept = now - self._looked_at > self.interval() * 1.5 + 0.1
        since, self._looked_at = max(self._looked_at, call.began_at if call else now), now
        if call is not self._call:
            self._call, self._waited, self._due = call, 0.0, self._threshold
            self._check_due = _DEADLOCK_CHECK
        if call is None or not self._threshold or has_overslept:
            return
        # Looking for a pause walks the caller's stack, which a call that has just begun is spared.
        if now - call.began_at >= min(self._threshold / 8, 1) and self._is_paused(call):
            return
        self._waited += now - since
        is_deadlocked = self._check_due <= self._waited < self._due and self._has_deadlock()
        if self._check_due <= self._waited:
            self._check_due = self._waited + _DEADLOCK_CHECK
        if self._waited >= self._due or is_deadlocked:
            self._due, self._check_due = max(self._threshold, 2 * self._waited), float("inf")
            report(call, self._waited)
            self._looked_at = clock.now()
