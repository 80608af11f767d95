"""Lists every place where a micro-batch reads a tensor's values. On a GPU, each makes the host wait for the device."""

import functools
import json
import re
import sys
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pretrain_draft
import pretrain_vlm
from tests.support import gpu_packages
from tests.support.launch import launch, words
from tests.support.parity import BASE

from megatron.core.pipeline_parallel import schedules

_READS = re.compile(
    r"(_local_scalar_dense|nonzero|masked_select|_?unique\w*|bincount|equal)\..*|repeat_interleave.Tensor"
)
_PACKAGES = {"megamm", "pretrain_vlm", "megatron", "transformers"}
_GRID = """
    get_vision_interpolation_indices_and_weights get_vision_position_ids get_vision_cu_seqlens get_max_seqlen
    get_image_features
"""
# None is megamm's. transformers reads the images' sizes once for each call of a tower.
# A GPU's run keeps the grids on the host, so _GRID costs it no wait.
REMAINING = {
    "smolvlm": {"transformers": "get_image_features _ignore_bidirectional_mask_sdpa"},
    "qwen3_vl": {"transformers": _GRID},
    "qwen3_vl_moe": {"transformers": _GRID},
}
JOBS = {"teacher": "--teacher-model {}", "draft": "--draft-layers 1 --draft-taps 2"}


class Reads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        indexes = args[1] if function.__name__.startswith(("index.", "index_put")) else ()
        if _READS.fullmatch(function.__name__) or any(x is not None and x.dtype == torch.bool for x in indexes):
            self.note()
        return function(*args, **(kwargs or {}))

    def note(self):
        frame = sys._getframe()
        while frame.f_code.co_filename != gpu_packages.__file__:
            module = frame.f_globals["__name__"]
            if (package := module.partition(".")[0]) in _PACKAGES and module != "megamm.compat.cpu_device":
                self.places.add((package, frame.f_code.co_name))
                return
            frame = frame.f_back

    def around(self, step, *args, **kwargs):
        def noted(stock):
            return lambda *args, **kwargs: (self.note(), stock(*args, **kwargs))[1]

        methods = {name: noted(getattr(torch.Tensor, name)) for name in ("tolist", "cpu", "numpy")}
        with self, mock.patch.multiple(torch.Tensor, **methods):
            return step(*args, **kwargs)


def train_and_list(flags, folder):
    reads = Reads()
    for name in ("forward_step", "backward_step"):
        setattr(schedules, name, functools.partial(reads.around, getattr(schedules, name)))
    main = pretrain_draft.main if "--draft-layers" in flags else pretrain_vlm.main
    gpu_packages.main_with((), {"attention": "torch"}, [*flags, "--megatron-log", f"{folder}/megatron.log"], main=main)
    (folder / "reads.json").write_text(json.dumps(list(reads.places)))


@pytest.mark.parametrize(("family", "job"), [*((name, "") for name in REMAINING), *(("qwen3_vl", x) for x in JOBS)])
def test_only_the_listed_places_read_values(tmp_path, tiny, data, family, job):
    """As on a GPU: the experts' width suits the grouped matmul, and the embedding's gradient is dense."""
    model = tiny(family, moe_intermediate_size=16) if "moe" in family else tiny(family)
    flags = words("--hf-model", model, "--train-data-path", data, BASE, "--train-iters 1 --overlap-grad-reduce")
    flags += words(JOBS.get(job, "").format(model))
    run = launch(functools.partial(train_and_list, flags), tmp_path).succeeded()
    found = set(map(tuple, json.loads((run.folder / "reads.json").read_text())))
    if family == "smolvlm":
        found.discard(("transformers", "forward"))  # one more in its tower, in transformers 5.17
    assert found == {(package, name) for package, names in REMAINING[family].items() for name in names.split()}
