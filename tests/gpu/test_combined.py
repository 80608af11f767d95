"""The features that move work between ranks, streams and the host do not race when they run together."""

import functools

import pytest

from tests.families.test_omni import mixed  # noqa: F401 (a fixture)
from tests.parallel import test_combined as combined


@pytest.fixture
def train(gpu):
    return functools.partial(gpu.train, races=True)


@pytest.mark.parametrize("case", combined.VIDEO_CASES)
def test_videos(train, tmp_path, tiny, case):
    combined.assert_videos_train(train, tmp_path, tiny, case)


def test_an_adapter_and_a_teacher(train, tmp_path, tiny):
    combined.assert_an_adapter_learns_from_a_teacher(train, tmp_path, tiny)


def test_sound_with_one_tower_cached_and_the_other_recomputed(train, tiny, mixed):  # noqa: F811
    combined.assert_sound_trains_beside_a_cached_tower(train, tiny, mixed)
