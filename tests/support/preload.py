"""What the fork server imports, so that no rank has to."""

import argparse
import atexit
import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import pretrain_vlm  # noqa: F401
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
gc.freeze()  # or each rank's first collection would copy every page that it shares with the server
atexit.register(gc.unfreeze)
