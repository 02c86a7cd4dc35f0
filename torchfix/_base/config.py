"""What is fixed for the life of one iterator."""

from typing import NamedTuple, Optional

from .layout import Layout
from .transfer import Transfer


class Fixes(NamedTuple):
    """Which of `settings.FIXES` are on."""

    interrupts: bool
    shutdown: bool
    pin_loop: bool
    worker: bool
    dead_worker: bool
    stall_report: bool
    shared_memory: bool
    inherited_garbage: bool
    file_positions: bool
    spawning: bool


class Config(NamedTuple):
    layout: Layout
    fixes: Fixes
    grace: Optional[float]  # TORCHFIX_GRACE_SECONDS, if that is set
    stall: float  # the seconds until a stall is reported, or 0 for never
    method: str  # the start method
    is_method_by_setting: bool  # whether TORCHFIX_START_METHOD has chosen it
    size: int = 0  # the number of workers
    timeout: float = 0  # TORCHFIX_TIMEOUT_SECONDS, if that applies to this loader
    dataset: str = ""  # the name of its class
    is_stream: bool = False  # whether that is an iterable dataset
    retries: int = 0  # TORCHFIX_RETRIES

    @property
    def survives_death(self) -> bool:
        """Whether the iterator can go on after a worker's death. With the fix `shutdown` off, the
        workers share torch's done event, whose lock the dead one may hold."""
        return bool(self.layout.workers) and self.fixes.dead_worker and self.fixes.shutdown

    def transfer(self) -> Transfer:
        return self.layout.transfer(self)
