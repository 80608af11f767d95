"""A step's collectives are held ahead of it, while the device works on the step before."""

from concurrent.futures import wait
from unittest import mock

import pytest
import torch

from megamm.data.loader import loader as loading
from megamm.data.loader.workers import Workers
from megamm.data.setup import DataSetup
from megamm.data.sources.dataset import dataset_of_rows
from megamm.data.sources.formats.locate import Locator
from megamm.data.stream.mixture import StepShape
from megamm.data.stream.packs import StreamOptions
from megamm.parallel.agreement import AgreedError
from megamm.parallel.layout import Layout
from tests.support.conversations import noise_image


def prepare_when_decoded(loader):
    wait([loader._pending[0].batches])
    loader.prepare_step()


def test_a_prepared_step_starts_without_a_collective_and_a_faulty_one_waits_for_its_turn(tmp_path, encoder, group):
    whole = noise_image(tmp_path / "a.jpg", (56, 56)).read_bytes()
    rows = [{"image": image, "caption": "the cat " * 15} for image in (whole, whole, whole[:1000])]
    setup = DataSetup({"train": dataset_of_rows(rows, "rows", Locator())}, encoder(), 64, "token", torch.float32)
    workers = Workers(setup, 1)
    try:
        loader = loading.Loader("train", workers, StreamOptions(64, shuffle=False), StepShape(1, 1, False), group)
        loader.begin(Layout(), 3)
        loader.start_step(rescale_weights=True)
        state, work = loader.state(), loader.work
        prepare_when_decoded(loader)
        assert (loader.state(), loader.packs) == (state, [(0,)]), "a checkpoint would skip the prepared step"

        with mock.patch.object(loading, "gather_objects", side_effect=AssertionError):
            loader.start_step(rescale_weights=True)
        assert (loader.packs, loader.work) == ([(1,)], work)
        assert next(loader.micro_batches(torch.device("cpu"))).rows == (1,)

        prepare_when_decoded(loader)
        with pytest.raises(AgreedError, match="item 2"):
            loader.start_step(rescale_weights=True)
    finally:
        workers.close()


def test_a_step_whose_rewriting_fails_is_still_ahead_of_the_position(encoder, group):
    rows = dataset_of_rows([{"text": "the cat"}] * 3, "rows", Locator())
    workers = Workers(DataSetup({"train": rows}, encoder(), 64, "token", torch.float32), 0)
    loader = loading.Loader("train", workers, StreamOptions(64), StepShape(1, 1, False), group)
    loader.begin(Layout(), 1)
    state = loader.state()
    with pytest.raises(AgreedError, match="no reply"):
        loader.start_step(True, rewrite=mock.Mock(side_effect=AgreedError("no reply")))
    assert loader.state() == state, "the last checkpoint would skip the step's rows"
