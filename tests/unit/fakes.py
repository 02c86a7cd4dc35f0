"""A real group whose workers are only handles. Tests write the workers' status themselves."""

from types import SimpleNamespace

from torchfix._adapters.torch import Torch13, TorchMessages
from torchfix._base.settings import FIXES
from torchfix._channel.status import State
from torchfix._contract import Config, Fixes, Transfer
from torchfix._group.group import Totals, WorkerGroup
from torchfix._reports.facts import unknown


class PlainMessages(TorchMessages):
    def failed_batch(self, batch, worker, error):
        return batch, error


class WithoutTorch(Torch13):
    messages = PlainMessages()

    def transfer(self, config):
        return Transfer()

    def stop_seconds(self, busy):
        return 5.0 * busy


class Popen(SimpleNamespace):
    is_given_up = False

    def give_up(self):
        self.is_given_up = True

    def has_exited(self):
        return self.is_given_up

    def close(self):
        pass


def add_worker(group, number):
    """Its pid is above any that Linux gives out, so no process has it."""
    worker, slot = group.add_worker(number, 0)
    worker.pid, worker.popen = 2**23 + number, Popen()
    worker.status.state = State.IDLE
    return worker


def new_group(size=2, **options):
    # The fix `worker` would take this process's wake-up descriptor.
    fixes = Fixes(*(name not in ("worker", "stall_report") for name in FIXES))
    config = Config(WithoutTorch(), fixes, None, 0, "fork", False, size)._replace(**options)
    group = WorkerGroup(config, Totals(config, None), unknown)
    for number in range(size):
        add_worker(group, number)
    group.lifecycle.start()
    return group
