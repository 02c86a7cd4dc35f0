"""Do something first when SIGTERM comes, and then let that signal do what it would have done.

A handler of the program's is left alone: `deferral` calls `run` before it. Any other action gets a
handler of ours in its place, which puts that action back and sends the signal again.

A Python handler cannot run while the main thread is in native code, where the default action would
still end the process. So ours is in place only while that thread waits for a batch.
"""

import _signal
import os
import signal
from types import FrameType
from typing import Callable, Optional

from . import signals, system

SIGTERM = int(signal.SIGTERM)


class Prelude:
    """Only the main thread may change this."""

    def __init__(self) -> None:
        self.run: Optional[Callable[[], None]] = None
        self._action = signals.new_action()  # the one that our handler stands in for

    def arm(self, function: Callable[[], None]) -> None:
        self.run = function
        # Windows has no such signal from outside, and its Ctrl-Break cannot be sent again.
        if SIGTERM in system.GROUP and _signal.getsignal(SIGTERM) in (_signal.SIG_DFL, None):
            self._action = signals.get_action(SIGTERM)  # It may be faulthandler's, or a library's.
            _signal.signal(SIGTERM, self)

    def disarm(self) -> None:
        if _signal.getsignal(SIGTERM) is self:
            # Python drops a signal whose handler has gone before it could run, so C goes first.
            signals.set_action(SIGTERM, self._action)
            _signal.signal(SIGTERM, _signal.SIG_DFL)
            signals.set_action(SIGTERM, self._action)
        self.run = None

    def hides_default(self, signum: int) -> bool:
        return _signal.getsignal(signum) is self and not self._action[0]

    def __call__(self, signum: int, frame: Optional[FrameType]) -> None:
        try:
            if self.run is not None:
                self.run()
        finally:
            self.disarm()
            os.kill(os.getpid(), SIGTERM)


prelude = Prelude()
