"""The steps of `megamm predict`, cheapest checks first. The ranks hand their answers to rank 0 through their store."""

import contextlib
import functools
import json
import math
import pickle
import sys
import uuid
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megamm.commands.predict.flags import InputFlags, LayoutFlags, PredictFlags, as_config, parse_flags
from megamm.commands.predict.model import Model, digest_of, find_model
from megamm.commands.predict.page import check_page, write_page
from megamm.commands.predict.questions import SET
from megamm.commands.predict.replying import Answer, Replier
from megamm.commands.predict.results import Results
from megamm.commands.predict.summary import counts_of, summary
from megamm.config import Config
from megamm.data.cache import name_for
from megamm.data.encoding.encoder import Encoder
from megamm.data.loader.skipped_rows import Policy, SkippedRows
from megamm.data.loader.workers import Workers
from megamm.data.setup import DataSetup
from megamm.data.sources.containers.split_names import SPLITS
from megamm.data.sources.dataset import Dataset
from megamm.data.sources.paths import open_dataset, weighted_paths
from megamm.data.sources.shards import has_split
from megamm.errors import UserError
from megamm.hf.tokenizer_comparison import tokenizer_fingerprint
from megamm.objectives.causal_lm import causal_lm
from megamm.objectives.objective import Setup
from megamm.objectives.own_forward import through_own_forward
from megamm.parallel.agreement import errors_shared, gather_objects
from megamm.replies.metrics import load_metrics
from megamm.replies.rows import as_prompts, say
from megamm.training.inference import why_not_in_layout
from megamm.training.ranks.job import Job
from megamm.training.setup.datasets import datasets_from_flags, read_options
from megamm.training.setup.layout_rules import plan_stages
from megamm.training.setup.model import compute_dtype
from megamm.training.setup.starting_point import download_weights, open_weights

_TIMEOUT = timedelta(hours=3)  # A rank may wait for another's download, its last replies, or the page.
_ANY_LENGTH = 2**20  # tokens of a prompt, for a model that states no context


def run(argv: Sequence[str]) -> None:
    flags, job = parse_flags(argv), Job()
    with contextlib.ExitStack() as stack, job.failing_together():
        with contextlib.redirect_stdout(sys.stderr):  # Only the figures go there.
            try:
                report = _predict(flags, job, stack)
            except torch.OutOfMemoryError:
                remedies = "Lower --eval-generate-rows or --max-pixels, pass --bf16, or split the model over ranks"
                raise UserError(f"{job.device} is out of memory. {remedies}.") from None
        job.say(report)


def _predict(flags: PredictFlags, job: Job, stack: contextlib.ExitStack) -> str:
    """Returns, on rank 0, what is to be printed."""
    config, metrics = as_config(flags, job.rank, job.size), load_metrics("--eval-generate", flags.replies.metrics)
    job.meet(_TIMEOUT)
    if job.rank == 0:
        check_page(flags)
    model = find_model(config)
    reason = why_not_in_layout(model.start.source, flags.data.seq_length, flags.replies.max_new_tokens)
    config = _laid_out(config, model, reason)
    with job.sharing_work():
        dataset = _open_rows(flags.data, config)
    total = min(len(dataset), flags.data.max_samples or len(dataset))
    setup = DataSetup(
        {SET: dataset}, _encoder(config, model), config.data.seq_length, "token", compute_dtype(config.bf16)
    )
    workers = Workers(setup, flags.data.num_workers)  # before CUDA and the process groups start
    job.before_failing.append(workers.kill)
    stack.callback(workers.kill)
    skips = flags.data.on_bad_sample == "skip", flags.data.on_long_sample == "skip"
    policy = SkippedRows(SET, total, Policy(*skips, flags.data.max_skipped_fraction, say, can_truncate=False))
    results = Results(flags, metrics, workers, policy, total, stack) if job.rank == 0 else None

    job.take_device(None)
    download_weights([model.start], config)
    group = job.start_process_groups(_TIMEOUT)
    stack.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    weights = open_weights(model.start, model.architecture, config, group, model.on_top)
    settings = _settings(flags, model, group)
    with errors_shared(group):
        if results:
            results.begin(model.name, settings)
    skipped, done = gather_objects((results.skipped_before, len(results.lines)) if results else ([], 0), group)[0]
    if rows := [*skipped, *range(done, total)]:  # A skipped row may have been mended, or the flags changed.
        if reason and results:
            say(f"notice: {reason}, so it replies through transformers' `generate`, a row at a time")
        replier = Replier(config, model, workers, policy, job.device)
        reply = functools.partial(replier.through_transformers if reason else replier.in_layout, weights)
        _reply_to(rows, reply, results, job, group)
    report = ""
    if results:
        if flags.page.file:
            write_page(flags, results, list(metrics), workers)
        report = _as_json(results) if flags.json else summary(flags, results, list(metrics), dataset)
    job.finish(group)
    return report


def _reply_to(
    rows: list[int], reply: Callable[..., Generator[None]], results: Results | None, job: Job, group: dist.ProcessGroup
) -> None:
    """Replicas wait for each other no more than the model needs: rank 0 picks their answers up as they are due."""
    prefix = gather_objects(uuid.uuid4().hex, group)[0]  # torchrun's store outlives a restart.
    store = dist.PrefixStore(prefix, job.open_store(_TIMEOUT))

    def send(answer: Answer) -> None:
        store.set(str(answer[0].row), pickle.dumps(answer))  # type: ignore[arg-type]

    with contextlib.closing(reply(rows, group, send)) as work:
        if results:
            results.collect(rows, store, work)
        else:
            deque(work, maxlen=0)


def _laid_out(config: Config, model: Model, reason: str | None) -> Config:
    """Refuses a layout that cannot run the model, and fills in the longest prompt."""
    context = getattr(model.start.source.config.get_text_config(), "max_position_embeddings", None)
    config = config.with_values(seq_length=config.data.seq_length or context or _ANY_LENGTH)
    if reason is None:
        return plan_stages(config, model.architecture.sizes)[0]
    for name in LayoutFlags.FLAGS:
        if config.value_of(name) != Config().value_of(name):
            raise UserError(
                f"{name} does not apply: {reason}, so each rank runs the whole stock model. Remove the flag."
            )
    return config


def _open_rows(flags: InputFlags, config: Config) -> Dataset:
    """Every rank must call it."""
    subset, dataset = flags.subset or ("valid" if flags.split else "train"), None
    paths = [path for _, path in weighted_paths("--data-path", flags.paths)]
    own = [name for name in SPLITS if all(has_split(path, name) for path in paths)]
    if flags.split:
        dataset = dict(zip(SPLITS, datasets_from_flags(config.data), strict=False)).get(subset)
    elif subset in ("train", *own):
        dataset = open_dataset("--data-path", flags.paths, read_options(flags, flags.num_workers), subset)
    if not dataset:
        remedy = "Give them a share in --split, or leave --split and --subset out"
        raise UserError(f"--data-path has no {subset} rows. {remedy}.")
    if "train" in own and own[1:] and not (flags.split or flags.subset) and config.rank == 0:
        say(f"notice: these are the training rows. For held-out rows, add --subset {' or '.join(own[1:])}")
    return as_prompts(dataset)


def _encoder(config: Config, model: Model) -> Encoder:
    source = model.start.source
    if not source.family.own_forward:
        return Encoder(model.processor, source.family, source.skeleton, config.data.seq_length)
    setup = Setup(replace(config, script_task="causal-lm"), model.start, lambda: model.processor)
    return through_own_forward(causal_lm(setup), setup).encoder()


def _settings(flags: PredictFlags, model: Model, group: dist.ProcessGroup) -> dict[str, Any]:
    """Returns what the replies depend on, besides their rows. The layout may change on a resume."""
    processor = model.processor
    return {
        **{name: flags.value_of(name) for name in ("--eval-max-new-tokens", "--bf16", "--own-forward")},
        "the digest of --hf-model": name_for(digest_of(model, group), tokenizer_fingerprint(processor.tokenizer)),
        "the digest of --chat-template": name_for(processor.chat_template),
        "the digest of --max-pixels and --processor-kwargs": name_for(processor.to_dict()),
    }


def _as_json(results: Results) -> str:
    figures = {name: None if math.isnan(value) else value for name, value in results.figures().items()}
    return json.dumps(counts_of(results.lines) | figures)
