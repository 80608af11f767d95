"""A flag that hides transfers says so where it cannot help."""

import types

import pytest

from megamm import UserError
from megamm.flags.parser import parse_flags
from megamm.models.layers import tp_overlap
from megamm.training.setup.overlap_rules import overlap_notices
from tests.support.launch import words
from tests.support.layouts import OFFLOAD, WARMUP_FLUSH, pp


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        (WARMUP_FLUSH, "no effect without an interleaved pipeline"),
        (OFFLOAD, "saves nothing on a CPU"),
    ],
)
def test_a_flag_that_cannot_help_gets_a_notice(flags, notice):
    (line,) = overlap_notices(parse_flags(words(pp(2), flags)), stages=[1, 1])
    assert notice in line


def test_transformer_engines_linear_layers_are_refused_with_overlapped_tensors(monkeypatch):
    monkeypatch.setattr(tp_overlap, "active", lambda: types.SimpleNamespace(engine_linear=True))
    with pytest.raises(UserError, match=r"--tp-comm-overlap .* --transformer-impl local"):
        tp_overlap.overlap_blocks(layer=None, plan=None, joined=[], how=None, regathers=())
