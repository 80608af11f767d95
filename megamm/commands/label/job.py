"""Opens the data and the teacher that the flags name. All that can be refused is, before any weight is read."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megamm.commands.label.flags import LabelFlags
from megamm.commands.label.server import ServedTeacher
from megamm.commands.label.teacher import LocalTeacher, setup_of
from megamm.commands.rows import open_data
from megamm.config import Config
from megamm.data.cache import name_for
from megamm.data.encoding.encoder import Encoder
from megamm.data.sources.dataset import Dataset
from megamm.errors import UserError
from megamm.hf.source import open_source, refuse_own_forward
from megamm.hf.tokenizer_comparison import tokenizer_fingerprint
from megamm.objectives.distillation.stored.folder import Manifest
from megamm.replies.rows import as_prompts
from megamm.replies.stock.model import load_model, open_weights
from megamm.training.inference import each_rank_alone, engine_for, why_not_in_layout
from megamm.training.setup.datasets import columns_from
from megamm.training.setup.model import compute_dtype, processor_for

# Batch size, ranks and the policies for bad rows may change on a resume. These may not.
_DECISIVE = """
    --generate --top-k --kd-temperature --bf16 --max-new-tokens --temperature --top-p --sample-top-k --seed
    --system-prompt --processor-kwargs --max-pixels
"""


class LabelJob(NamedTuple):
    flags: LabelFlags
    dataset: Dataset
    settings: dict[str, Any]
    manifest: Manifest | None  # of the logits, if there are to be any
    replies: Path | None
    batch_size: int  # the rows that a rank gives its teacher at once
    load: Callable[[], LocalTeacher | ServedTeacher]


def open_job(
    flags: LabelFlags, device: torch.device, group: dist.ProcessGroup, stack: contextlib.ExitStack
) -> LabelJob:
    dataset = open_data(flags.data, flags.rows)
    digests = [file.rows.digest for source in dataset.sources for file in source.files]
    settings = {name: flags.value_of(name) for name in _DECISIVE.split()}
    settings["the digest of --data-path"] = name_for(digests, len(dataset))
    settings |= columns_from(flags.rows).describe()
    if flags.train_on_prompt:
        settings["--train-on-prompt"] = True
    replies = None
    if flags.replies.generate:  # Replies name their media by absolute paths.
        roots = {"--media-root": flags.rows.media_root, "--lmdb-path": flags.rows.lmdb_path}
        settings |= {name: str(path.resolve()) for name, path in roots.items() if path}
        dataset, replies = as_prompts(dataset), flags.replies.file or flags.output / "replies.jsonl"
        settings["--replies-file"] = flags.replies.file and str(flags.replies.file.resolve())
    if flags.server.url:
        server = ServedTeacher(flags.server.url, flags)
        settings["--teacher-model"] = server.name
        if flags.server.extra_body:
            settings["--extra-body"] = flags.server.extra_body
        return LabelJob(flags, dataset, settings, None, replies, flags.server.concurrency, server.reached)

    if flags.local.shard and group.size() == 1:
        raise UserError("--shard-teacher needs several ranks. Use torchrun --nproc-per-node N -m megamm label.")
    assert flags.teacher is not None
    source = open_source(flags.teacher, flags.local.trust_remote_code)
    refuse_own_forward(source, "megamm label")
    processor = processor_for(flags.local, source)
    seq_length = flags.local.seq_length
    encoder = Encoder(processor, source.family, source.skeleton, seq_length, flags.train_on_prompt, role="teacher")
    weights, fingerprint = open_weights(source)
    tokenizer, template = tokenizer_fingerprint(processor.tokenizer), name_for(processor.chat_template)
    settings["the digest of --teacher-model"] = name_for(fingerprint, tokenizer)
    settings["the digest of --chat-template"] = template
    manifest = None
    if flags.top_k:
        size = source.architecture.sizes.vocabulary
        k = min(flags.top_k, size)
        manifest = Manifest(flags.teacher, flags.kd_temperature, k, size, tokenizer, template, digests)

    def load() -> LocalTeacher:
        dtype, most = compute_dtype(flags.local.bf16), flags.replies.max_new_tokens
        if flags.top_k or flags.local.shard or why_not_in_layout(source, seq_length, most):
            model = load_model(source, weights, device, dtype, flags.local.shard)
        else:
            config, setup = Config(bf16=flags.local.bf16), setup_of(encoder, dtype)
            setup, ranks = replace(setup, seq_length=seq_length or setup.seq_length), each_rank_alone(config, device)
            model = stack.enter_context(engine_for(config, source, source.architecture, weights, setup, ranks))
        return LocalTeacher(flags, model, source, encoder, group if flags.local.shard else None)

    return LabelJob(flags, dataset, settings, manifest, replies, flags.local.micro_batch_size, load)
