"""Prepares everything that `pretrain()` is handed, cheapest checks first, and finishes up after it."""

import contextlib
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import torch

from megamm.checkpoint.hf_export import check_destination
from megamm.checkpoint.hf_weights import HFWeights
from megamm.checkpoint.processor import load_processor
from megamm.checkpoint.source import open_source
from megamm.compat import cpu_device, fsdp, grad_norm, output, param_groups, startup
from megamm.data.collate import Collator
from megamm.data.encode import Encoder
from megamm.data.workers import Workers
from megamm.families.skeleton import DecoderSizes
from megamm.models.flops import FlopCounter
from megamm.training.arguments import AddFlags, parse_flags
from megamm.training.datasets import DatasetProvider, provide_datasets
from megamm.training.export import export_run
from megamm.training.feed import Feed
from megamm.training.flag_rules import check_flags
from megamm.training.job import Job
from megamm.training.layout_rules import plan_stages
from megamm.training.megatron_config import configure_megatron, set_connection_limit
from megamm.training.metrics import Metrics, append_text
from megamm.training.model_provider import ModelProvider
from megamm.training.optimizer_groups import check_components, group_overrides
from megamm.training.summary import summary

from megatron.training.callbacks import Callback


@dataclass(frozen=True)
class Run:
    config: Any
    model_provider: ModelProvider
    data_iterators: Callable[..., Any]
    callbacks: list[Callback]


@contextlib.contextmanager
def start_run(
    dataset_provider: DatasetProvider, extra_args_provider: AddFlags | None, argv: Sequence[str] | None
) -> Iterator[Run]:
    job = Job()
    with job.failing_together():
        args = parse_flags(sys.argv[1:] if argv is None else argv, extra_args_provider)
        check_flags(args)
        set_connection_limit(args)
        timeout = timedelta(minutes=args.distributed_timeout_minutes)
        job.meet(timeout)

        source = open_source(args.hf_model, args.trust_remote_code)
        sizes = DecoderSizes.of(source.config)
        stages = plan_stages(args, sizes)
        args.global_batch_size = args.global_batch_size or _packs_at_once(args)
        check_components(args, source)
        log = _open_outputs(args, job, source.folder)
        output.send_megatron_output_to(log)

        processor = load_processor(
            source, args.processor_kwargs, args.max_pixels, args.chat_template, args.trust_remote_code
        )
        encoder = Encoder(processor, source.family, source.skeleton)
        datasets = provide_datasets(dataset_provider, args)
        dtype = torch.bfloat16 if args.bf16 else torch.float32
        workers = Workers(
            Collator(datasets, encoder, args.seq_length, args.loss_normalization, dtype), args.num_workers
        )
        job.before_failing.append(workers.kill)

        weights = HFWeights(source.weights_folder(), source.skeleton)
        weights.check()
        group = job.start_process_groups(args.distributed_backend, timeout)
        args.distributed_backend = torch.distributed.get_backend()
        models = ModelProvider(args, source, weights, stages, job.device)
        feed = Feed(args, workers, group, job.device, lambda: models.layout)

        _patch_megatron(job.device)
        param_groups.add_group_overrides(group_overrides(args, source))
        config = configure_megatron(args, sizes, stages, train_iters=feed.steps["train"], eval_iters=feed.eval_iters)
        metrics = Metrics(args, job, group, feed, FlopCounter(source.skeleton, source.family, args.freeze))
        job.say(summary(args, job, source, encoder.template, feed, stages, log.name))

        yield Run(config, models, feed.provider(), [models, metrics, feed])

        if args.export_hf is not None:
            export_run(args, models.stages, source, weights, processor, group)
            job.say(f"exported to {args.export_hf}")
        workers.close()
        job.finish()


def _packs_at_once(args: Namespace) -> int:
    sharing = args.tensor_model_parallel_size * args.pipeline_model_parallel_size * args.context_parallel_size
    return args.micro_batch_size * args.world_size // sharing


def _open_outputs(args: Namespace, job: Job, source: Path) -> TextIO:
    """Fails now on any output that could not be written later. Returns the file for Megatron's own output."""
    if job.rank > 0:
        return Path(os.devnull).open("w")
    if args.export_hf is not None:
        check_destination("--export-hf", args.export_hf, [source])
    if args.metrics_file is not None:
        append_text("--metrics-file", args.metrics_file, "")
    if args.megatron_log is not None:
        flag, path = "--megatron-log", args.megatron_log
    elif args.tensorboard_dir is not None:
        flag, path = "--tensorboard-dir", Path(args.tensorboard_dir) / "megatron.log"
    else:
        return tempfile.NamedTemporaryFile("w", prefix="megatron-", suffix=".log", delete=False)  # type: ignore[return-value]
    append_text(flag, path, "")
    return path.open("a")


def _patch_megatron(device: torch.device) -> None:
    if device.type == "cpu":
        cpu_device.run_megatron_on_cpu()
    startup.skip_native_kernels()
    grad_norm.use_accurate_grad_norm()
    fsdp.use_presharded_fsdp()
