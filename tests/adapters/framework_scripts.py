"""Scripts built on real frameworks, for test_frameworks.py. Run as: python FILE FUNCTION."""

import itertools
import os
import signal
import sys
import time

import torch

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

PAUSE_AT = 3


def step(number):
    """One step lasts until the test has sent its signal."""
    if number == PAUSE_AT:
        say("ready")
        parts.wait_for()
        time.sleep(0.5)  # long enough for a worker that cannot bear the signal to die of it


def catch_sigterm():
    caught = []
    signal.signal(signal.SIGTERM, lambda *_: caught.append(True))
    return caught


def numba_after_fork():
    """numba's OpenMP layer ends a forked process with SIGTERM, and returns with nothing done."""
    os.environ["NUMBA_THREADING_LAYER"] = "omp"
    import numba

    @numba.njit(parallel=True)
    def total():
        result = 0
        for index in numba.prange(1000):
            result += index
        return result

    assert total() == 499500
    return lambda index: say("total", total())


def fit(dataset, epochs):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4))

        def configure_optimizers(self):
            return torch.optim.Adam([self.weight])

        def training_step(self, batch):
            say("batch", parts.index_of(batch))
            step(self.global_step + 1)
            return (batch * self.weight).sum()

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
    try:
        trainer.fit(Module(), loader(dataset, persistent_workers=True))
    finally:
        say("steps", trainer.global_step)


def lightning(work):
    if work == "numba":
        fit(Samples(PAUSE_AT - 1, numba_after_fork()), epochs=1)
    else:
        fit(Samples(work=getattr(parts, work), first=PAUSE_AT), epochs=1)


def lightning_epochs():
    fit(Samples(20), epochs=2)


def ranks_epoch():
    torch.distributed.init_process_group("gloo")
    model, dataset = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), Samples(40)
    batches = loader(dataset, sampler=torch.utils.data.DistributedSampler(dataset))
    for number, batch in enumerate(batches, 1):
        say("batch", parts.index_of(batch))
        step(number)
        model(batch).sum().backward()
    torch.distributed.destroy_process_group()


def hugging_face():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Regression(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class Preemption(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            step(state.global_step)
            control.should_save = control.should_training_stop = bool(caught)

    caught = catch_sigterm()
    arguments = TrainingArguments("run", use_cpu=True, report_to="none", dataloader_num_workers=2)
    rows = [{"x": torch.rand(4)} for _ in range(400)]
    Trainer(Regression(4, 1), arguments, train_dataset=rows, callbacks=[Preemption()]).train()
    say("\ncheckpoints", *os.listdir("run"))


def rank():
    caught = catch_sigterm()
    torch.distributed.init_process_group("gloo")
    batches = iter(loader(Samples()))
    for number in itertools.count(1):
        next(batches)
        step(number)
        stop = torch.tensor(len(caught))
        torch.distributed.all_reduce(stop)
        if stop:
            break
    say("steps", number, len([next(batches) for _ in range(8)]))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
