"""What the recipes leave to the reader: a loader, a step and a checkpoint."""

import os
import time

import torch

RANK = os.environ.get("RANK", "0")
steps = 0


def read_from_the_network(index):
    time.sleep(3600 if index == 8 and os.path.exists("hang") else 0.01)
    return torch.tensor(index)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1000000

    def __getitem__(self, index):
        return read_from_the_network(index)


loader = torch.utils.data.DataLoader(Samples(), num_workers=2)


def say(*words):
    os.write(1, f"rank {RANK} {' '.join(map(str, words))}\n".encode())


def train_step(batch):
    global steps
    steps += 1
    if steps % 8 == 0:
        say("step", steps)


def load_checkpoint():
    global steps
    if os.path.exists(f"checkpoint{RANK}"):
        steps = torch.load(f"checkpoint{RANK}")
        say("resumed", steps)


def save_checkpoint():
    torch.save(steps, f"checkpoint{RANK}")
    say("saved", steps)
