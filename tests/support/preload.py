"""What the fork server imports, so that no rank has to."""

import atexit
import functools
import gc
import importlib
import os
import socket
import threading
import time
from importlib import metadata

import pytest  # noqa: F401 (Each rank imports the main script, and most a test's module.)
import torch
import torch.distributed as dist
import tqdm
from PIL import Image
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import pretrain_draft  # noqa: F401
from megamm.flags.parser import parse_flags
from megamm.training.watching import hardware
from tests import PYTHONS_GC_THRESHOLD
from tests.support import launch, tiny_models  # noqa: F401
from tests.support.flag_caches import cache_flag_texts

_STORE_WAIT_SECONDS = 5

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


def _read_entry_points_once():
    """torch and megamm each read those of every installed package. A package that a test adds is still read."""
    read = metadata.Distribution.entry_points.fget
    packages = [one for one in metadata.distributions() if isinstance(one, metadata.PathDistribution)]
    known = {package._path: read(package) for package in packages}

    def entry_points(package):
        return known[package._path] if package._path in known else read(package)

    metadata.PathDistribution.entry_points = property(entry_points)


def _time_matmuls_once():
    """Each rank would time a matmul for its MFU."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    hardware.peak_flops = functools.cache(hardware.peak_flops)
    for dtype in (torch.float32, torch.bfloat16):
        hardware.peak_flops(torch.device("cpu"), dtype)


def _connect_as_soon_as_rank_0_listens():
    """A rank that comes before rank 0 would try again only after half a second or more."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    create_store = rendezvous._create_c10d_store

    def create_when_listening(host, port, rank, *args, **kwargs):
        deadline = time.monotonic() + _STORE_WAIT_SECONDS
        while rank > 0 and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex((host, port)) == 0:
                    break
            time.sleep(0.01)
        return create_store(host, port, rank, *args, **kwargs)

    rendezvous._create_c10d_store = create_when_listening


def _share_gloos_thread():
    """Each of a rank's two dozen groups would have a thread of its own, which wakes a hundred times a second."""
    gloo = dist.ProcessGroupGloo
    create = gloo.__init__

    def create_on_the_first_groups_device(group, store, rank, size, *options, **settings):
        if options or not dist.is_initialized() or dist.distributed_c10d.get_backend() != "gloo":
            return create(group, store, rank, size, *options, **settings)
        first, shared = dist.group.WORLD._get_backend(torch.device("cpu")).options, gloo._Options()
        shared._devices, shared._threads, shared._timeout = first._devices, first._threads, settings["timeout"]
        return create(group, store, rank, size, shared)

    gloo.__init__ = create_on_the_first_groups_device


cache_flag_texts()
parse_flags([])
_read_entry_points_once()
_time_matmuls_once()
_connect_as_soon_as_rank_0_listens()
_share_gloos_thread()
get_checkpoint_conversion_mapping("legacy")  # compiles a thousand patterns on its first call
Image.preinit()
tqdm.tqdm.monitor_interval = 0  # Its thread would outlast a run.
tqdm.tqdm.set_lock(threading.RLock())  # in place of a semaphore for each rank
if hasattr(os, "SCHED_BATCH"):  # Ranks outnumber the cores, and gloo's threads would keep interrupting them.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.set_threshold(*PYTHONS_GC_THRESHOLD)
gc.freeze()  # or each rank's first collection would copy every page that it shares with the server
atexit.register(gc.unfreeze)
