"""Qwen3.5, dense and MoE: Qwen3-VL's media without deepstack. Its linear attention is in decoders.py."""

import dataclasses

from megamm.families import qwen3_vl

FAMILY = dataclasses.replace(
    qwen3_vl.FAMILY,
    model_types=("qwen3_5", "qwen3_5_moe"),
    components={"vision": ("model.visual",), "projector": ("model.visual.merger",)},
)
