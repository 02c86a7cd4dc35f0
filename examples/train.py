"""Train a small classifier on generated images. Ctrl-C stops it; SIGTERM saves it first."""

import argparse
import signal
import time
from typing import Any, Iterator, List, Tuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torchfix  # noqa: F401 - the only line that is about torchfix


class Bars(Dataset):
    """Noisy 8x8 images with one bright row. The label is that row."""

    def __init__(self, delay: float) -> None:
        self.delay = delay

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> Tuple[torch.Tensor, int]:
        time.sleep(self.delay)  # as reading and decoding a file would take
        image = torch.randn(1, 8, 8)
        image[0, index % 8] += 1.5
        return image, index % 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--delay", type=float, default=0.002, help="seconds to load one sample")
    parser.add_argument("--checkpoint", default="checkpoint.pt")
    parser.add_argument("--resume", action="store_true", help="catch Ctrl-C, and go on")
    args = parser.parse_args()

    stop: List[int] = []
    signal.signal(signal.SIGTERM, lambda signum, frame: stop.append(signum))

    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = DataLoader(Bars(args.delay), batch_size=32, shuffle=True, num_workers=args.workers)

    def train(epoch: int, batches: Iterator[Any]) -> int:
        step = 0
        for step, (images, labels) in batches:
            loss = nn.functional.cross_entropy(model(images).view(-1, 8), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 16 == 0:
                print(f"epoch {epoch} step {step} loss {loss.item():.2f}", flush=True)
            if stop:
                break
        return step

    for epoch in range(args.epochs):
        batches = enumerate(loader)
        while True:
            try:
                step = train(epoch, batches)
                break
            except KeyboardInterrupt:
                if not args.resume:
                    raise
                print("interrupted; going on", flush=True)
        if stop:
            break
    torch.save({"model": model.state_dict(), "epoch": epoch, "step": step}, args.checkpoint)
    print(f"saved {args.checkpoint} at epoch {epoch} step {step}")


if __name__ == "__main__":
    main()
