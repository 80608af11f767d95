"""What the fork server imports, so that no rank has to."""

import argparse
import atexit
import functools
import gc
import importlib

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import pretrain_draft  # noqa: F401
from megamm.training import hardware
from tests.support import launch, tiny_models  # noqa: F401

from megatron.training.argument_utils import ArgumentGroupFactory
from megatron.training.arguments import add_megatron_arguments

_HELP = {}

for family, parts in {
    "idefics3": ("modeling", "processing", "image_processing"),
    "smolvlm": ("modeling", "processing", "image_processing", "video_processing"),
    "qwen2_5_vl": ("modeling", "processing"),
    "llava": ("modeling", "processing"),
    **dict.fromkeys(
        ("qwen2_vl", "glm4v", "llava_onevision"), ("modeling", "processing", "image_processing", "video_processing")
    ),
    **dict.fromkeys(("qwen3_vl", "internvl"), ("modeling", "processing", "video_processing")),
    **dict.fromkeys(("gemma3", "hunyuan_vl"), ("modeling", "processing", "image_processing")),
    **dict.fromkeys(("llama", "qwen2", "qwen3_moe", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "siglip"), ("modeling",)),
    **dict.fromkeys(("qwen2_5_omni", "qwen3_omni_moe"), ("modeling", "processing")),
    "whisper": ("feature_extraction",),
    "got_ocr2": ("image_processing",),
    "clip": ("modeling", "image_processing"),
    "auto": ("processing", "tokenization", "image_processing", "video_processing"),
}.items():
    for part in parts:
        importlib.import_module(f"transformers.models.{family}.{part}_{family}")

# Megatron reads its own source for the help texts of its flags, which takes half a second a rank.
ArgumentGroupFactory._get_field_docstrings = lambda self, cls, read=ArgumentGroupFactory._get_field_docstrings: dict(
    _HELP.get(cls) or _HELP.setdefault(cls, read(self, cls))
)
add_megatron_arguments(argparse.ArgumentParser())
get_checkpoint_conversion_mapping("legacy")  # compiles a thousand patterns on its first call
# Each rank would time a matmul for its MFU. One thread, since OpenMP's do not survive a fork.
torch.set_num_threads(1)
hardware.peak_flops = functools.cache(hardware.peak_flops)
for dtype in (torch.float32, torch.bfloat16):
    hardware.peak_flops(torch.device("cpu"), dtype)
gc.freeze()  # or each rank's first collection would copy every page that it shares with the server
atexit.register(gc.unfreeze)
