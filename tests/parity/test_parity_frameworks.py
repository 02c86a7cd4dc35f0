"""Libraries that build on the loader, each doing its usual job on stock torch and with torchfix."""

import functools
import hashlib
import io
import os
import shutil
import signal
import sys
import tarfile
import warnings

import compare
import numpy
import pytest
import torch
from support import indices, job, parity

import torchfix
from torchfix._doctor.parts import Samples, loader, say

pytestmark = pytest.mark.frameworks
framework = parity(180, start_method="fork", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")


def begin():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    numpy.random.seed(0)


def say_digest(*tensors):
    say("digest", hashlib.sha256(repr([each.tolist() for each in tensors]).encode()).hexdigest())


def assert_patched(batches):
    """So that a library which goes around torchfix cannot pass for one that it does not harm."""
    assert hasattr(batches, "_torchfix") == (os.environ["TORCHFIX_DISABLE"] != "1")


@framework
def test_litdata_fills_its_cache_and_streams_from_it():
    begin()
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming.dataloader import CacheDataLoader

    options = {"cache_dir": "cache", "chunk_bytes": None, "num_workers": 2, "batch_size": 4}
    list(CacheDataLoader(Samples(16), **options))
    say(sorted(os.listdir("cache")))
    assert os.path.exists("cache/index.json")
    streaming = StreamingDataLoader(StreamingDataset("cache"), num_workers=2, batch_size=2)
    say(indices(streaming))


class Rows(Samples):
    file = None

    def __getitem__(self, index):
        import h5py

        self.file = self.file or h5py.File("rows.h5", "r")
        return self.file["rows"][index]


@framework
def test_h5py_reopens_the_file_for_writing_after_each_pass():
    import h5py

    with h5py.File("rows.h5", "w") as file:
        file["rows"] = numpy.arange(8)
    for limit in (8, 1) * 5:
        say([int(batch) for _, batch in zip(range(limit), loader(Rows(8)))])
        with h5py.File("rows.h5", "a") as file:
            file["rows"][:] += 1
    os.remove("rows.h5")


@framework
def test_monai_has_finished_writing_its_cache_after_break():
    begin()
    from monai import data, transforms

    steps = transforms.Compose([transforms.ScaleIntensity(), transforms.RandFlip(0.5)])
    steps.set_random_state(0)
    images = [numpy.random.rand(1, 32, 32) for _ in range(40)]
    dataset = data.PersistentDataset(images, steps, cache_dir="cache")
    for batch in data.DataLoader(dataset, batch_size=4, num_workers=2):
        say_digest(batch)
        break
    assert all(torch.load(f"cache/{n}", weights_only=False).any() for n in os.listdir("cache"))
    shutil.rmtree("cache")
    os.mkdir("cache")
    say_digest(*data.DataLoader(dataset, batch_size=4, num_workers=2))
    say(len(os.listdir("cache")))


@framework
def test_fastai_trains():
    begin()
    from fastai.basics import DataLoaders, Learner, MSELossFlat, set_seed

    set_seed(0)
    rows = [(x, x.sum(0, keepdim=True)) for x in torch.rand(32, 4)]
    batches = DataLoaders.from_dsets(rows[:24], rows[24:], bs=4, num_workers=2, device="cpu")
    learner = Learner(batches, torch.nn.Linear(4, 1), loss_func=MSELossFlat())
    with learner.no_logging():
        learner.fit(2)
    say_digest(*learner.recorder.losses, learner.get_preds()[0])


class Pictures(Samples):
    transform = None

    def __getitem__(self, index):
        from PIL import Image

        pixels = numpy.random.RandomState(index).randint(0, 255, (24, 24, 3), "uint8")
        return self.transform(Image.fromarray(pixels)), index


@framework
@pytest.mark.parametrize("endless", [False, True])
def test_timm_augments(endless):
    begin()
    from timm.data import create_loader

    options = {"is_training": True, "num_workers": 2, "use_prefetcher": False}
    batches = create_loader(Pictures(12), 16, 4, use_multi_epochs_loader=endless, **options)
    say_digest(*(part for _ in range(2) for batch in batches for part in batch))
    assert_patched(batches.iterator if endless else batches._iterator)


@framework
def test_hugging_face_datasets_by_batch_and_as_a_stream():
    begin()
    import datasets

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_dict({"x": list(range(24))}).map(lambda row: {"y": row["x"] * 2})
    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=4)
    for dataset in (table, torch.utils.data.Subset(table.with_format("torch"), range(9)), stream):
        batches = loader(dataset, batch_size=3)
        say_digest(next(iter(batches))["y"], *(batch["y"] for batch in batches))


def write_shards():
    for shard in range(2):
        with tarfile.open(f"shard-{shard}.tar", "w") as archive:
            for number in range(shard * 6, shard * 6 + 6):
                entry = tarfile.TarInfo(f"{number}.cls")
                entry.size = len(str(number))
                archive.addfile(entry, io.BytesIO(str(number).encode()))


@framework
@pytest.mark.parametrize("source", ["shard-{0..1}.tar", "pipe:cat shard-{0..1}.tar"])
def test_webdataset_reads_its_shards(source):
    begin()
    import webdataset

    write_shards()
    dataset = webdataset.WebDataset(source, shardshuffle=False).decode().to_tuple("cls")
    batches = webdataset.WebLoader(dataset, batch_size=2, num_workers=2)
    say_digest(next(iter(batches))[0], *(batch[0] for batch in batches))


@job(180)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_webdataset_pipe_dies_of_a_group_signal_with_and_without_workers(workers):
    begin()
    import webdataset

    write_shards()
    signal.signal(signal.SIGTERM, lambda *_: None)
    source = "pipe:exec 2>/dev/null; kill -TERM 0; cat shard-0.tar"
    dataset = webdataset.WebDataset(source, shardshuffle=False)
    with pytest.raises(Exception, match="exit -15|empty file"):
        list(loader(dataset, num_workers=workers))


GEVENT = """
from gevent import get_hub, monkey
def patch(worker_id=0):
    monkey.patch_all({options})
    get_hub().exception_stream = None  # stock's feeder threads fail in each forked worker
{first}
import operator, torchfix
from torch.utils.data import DataLoader
# Not tensors: stock cannot fetch those over gevent's sockets.
batches = DataLoader(range(6), num_workers=2, collate_fn=operator.itemgetter(0), {init})
print(list(batches), next(iter(batches)), list(batches))
"""


@pytest.mark.parametrize("options", ["", "thread=False", "thread=False, os=False, socket=False"])
def test_gevent(execute, options):
    code = GEVENT.format(options=options, first="patch()", init="")
    compare.compare(functools.partial(execute, sys.executable, "-c", code), 180)


def test_gevent_in_the_workers_alone(execute):
    code = GEVENT.format(options="thread=False, ssl=False", first="", init="worker_init_fn=patch")
    compare.compare(functools.partial(execute, sys.executable, "-c", code), 180)


@job(180)
def test_status_says_that_gevent_leaves_loaders_stock():
    from gevent import monkey

    monkey.patch_time()
    assert "gevent has monkey-patched" in torchfix.status()["fixes"]["worker"]["reason"]
