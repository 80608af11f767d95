"""The way from the workers to the device, and the cache that stands in for them."""

import contextlib
import dataclasses
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from PIL import Image

from megamm.data.loader.loader import Loader
from megamm.data.loader.shared_memory import SharedResult
from megamm.data.loader.staging import Stager, copied_ahead
from megamm.data.loader.workers import Workers, run_now
from megamm.data.setup import DataSetup
from megamm.data.sources.dataset import dataset_of_rows
from megamm.data.sources.formats.locate import Locator
from megamm.data.stream.mixture import StepShape
from megamm.data.stream.packs import StreamOptions
from megamm.data.towers.feature_cache import FeatureCache
from megamm.data.towers.media_assignment import TowerOptions
from megamm.parallel.layout import Layout
from tests.support.conversations import noise_image
from tests.support.labels import dialogue

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def load(encoder, group):
    def build(rows, stager=None, cache=None):
        towers = TowerOptions(True, None, frozenset(["image"])) if cache else TowerOptions()
        datasets = {"train": dataset_of_rows(rows, "rows", Locator())}
        workers = Workers(DataSetup(datasets, encoder(), 64, "token", torch.float32, towers=towers), 0)
        options, shape = StreamOptions(64, shuffle=False, packing=False), StepShape(len(rows), 1, False)
        loader = Loader("train", workers, options, shape, group, stager=stager, cache=cache)
        loader.begin(Layout(), 100)
        return loader

    return build


def first_batch(loader):
    loader.start_step(True)
    return next(loader.micro_batches(CPU))


@pytest.mark.parametrize("rows", [3, 2**18])
def test_a_shared_result_keeps_values_of_any_type_and_stride(rows):
    wide = torch.randn(rows, 3)
    sent = {"a": [wide.T, wide.bfloat16(), wide[:1, 1]], "b": (torch.tensor(7), wide[:0], wide > 0)}
    arrived = pickle.loads(ForkingPickler.dumps(SharedResult(sent)))
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)


def test_batches_are_pinned_off_the_training_thread(load, monkeypatch):
    threads = {}
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: threads.update({id(x): threading.get_ident()}) or x)
    batch = first_batch(load([dialogue("what", "a", image=Image.new("RGB", (56, 56)))], Stager(GPU, threaded=True)))
    (call,) = batch.towers.calls
    for tensor in (batch.input_ids, batch.weights, batch.media[0].route.slots, call.inputs["pixel_values"]):
        assert threads[id(tensor)] != threading.get_ident()
    assert threads[id(call.inputs["position_ids"])] != threading.get_ident()
    assert id(call.on_host["image_grid_thw"]) not in threads


def test_only_the_staging_thread_is_held_to_one_core(request):
    """Compiled code is guarded on the count, and a GPU recomputes in a thread that may start after this one."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    assert Stager(CPU, threaded=True).submit(torch.get_num_threads).result() == 1
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


def test_a_batch_is_copied_on_a_side_stream_while_the_one_before_it_trains(monkeypatch):
    log, current = [], ["training"]

    @dataclasses.dataclass
    class Stream:
        name: str

        def wait_stream(self, other):
            log.append(f"{self.name} waits for {other.name}")

    @contextlib.contextmanager
    def on(stream):
        current.append(stream.name)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream(current[-1]))
    monkeypatch.setattr(torch.Tensor, "to", lambda x, _, non_blocking: log.append(f"{current[-1]} copies {x}") or -x)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: log.append(f"{stream.name} holds {x}"))
    for (copy,) in copied_ahead([(torch.tensor(1),), (torch.tensor(2),)], GPU, Stream("side")):
        log.append(f"train on {copy}")
    assert log == [
        *("side copies 1", "training waits for side", "side copies 2", "training holds -1", "train on -1"),
        *("training waits for side", "training holds -2", "train on -2"),
    ]


def test_a_kept_image_is_not_decoded_until_its_file_changes(tmp_path, encoder, load, monkeypatch):
    path, kept = noise_image(tmp_path / "a.bmp", (56, 56)), {"features": torch.randn(4, 8)}
    loader = load([dialogue("what", "a", image=path)], cache=FeatureCache(tmp_path, 2**20, run_now))
    first_batch(loader).towers.calls[0].keep[0](kept)
    with monkeypatch.context() as patch:
        patch.delattr(type(encoder().media), "decoded")
        torch.testing.assert_close(first_batch(loader).towers.calls[0].inputs, kept)
    noise_image(path, (56, 56), seed=1)  # of the same size in bytes
    assert "pixel_values" in first_batch(loader).towers.calls[0].inputs


def test_the_cache_stays_within_its_bound_and_leaves_no_file(tmp_path):
    cache = FeatureCache(tmp_path, 10_000, run_now)
    for number in range(4):
        cache.keep(str(number), {"x": torch.full((1000,), float(number))})
    assert [key in cache for key in "0123"] == [True, True, False, False]
    assert cache.full and cache["1"]["x"].tolist() == [1] * 1000
    assert not list(tmp_path.iterdir())


def test_an_image_object_is_turned_upright_once(tmp_path, load):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(noise_image(tmp_path / "a.png", (112, 56))).save(path := tmp_path / "a.jpg", exif=exif)
    ours, wanted = (first_batch(load([dialogue("what", "a", image=x)])) for x in (Image.open(path), path))
    torch.testing.assert_close(ours.towers.calls[0].inputs, wanted.towers.calls[0].inputs, rtol=0, atol=0)
