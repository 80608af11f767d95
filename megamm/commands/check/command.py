"""Runs the user's layout on a miniature of their model, through the real `pretrain()`, beside plain HF."""

import functools
import json
import math
import multiprocessing
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import pretrain_vlm
from megamm.checkpoint.source import open_source
from megamm.commands.check import miniature, reference
from megamm.commands.check.local_ranks import run_ranks
from megamm.commands.check.recorder import GradientRecorder
from megamm.commands.check.report import Report
from megamm.data.encode import Encoder
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.training.arguments import parse_flags
from megamm.training.flag_rules import check_flags, flag_for
from megamm.training.layout_rules import layout_string, plan_stages
from megamm.training.megatron_flags import HONOURED
from megamm.training.model_setup import architecture_for, processor_for
from megamm.training.optimizer_groups import check_components
from megamm.training.start import find_start
from megamm.training.summary import describe_layout

_STEPS = 3
_NOT_CHECKED = ("--lora-", "--teacher-", "--kd-", "--mtp-", "--moe-aux-", "--task")
_KEEP_FLAGS = {"--keep-last-checkpoints", "--keep-best-checkpoint"}


def run(argv: Sequence[str]) -> None:
    torch.set_num_threads(1)  # The ranks are forked, and OpenMP's threads do not survive that.
    transformers.logging.disable_progress_bar()
    args = _parse(argv)
    source = open_source(args.hf_model, args.trust_remote_code) if args.hf_model else find_start(args).source
    stages = plan_stages(args, DecoderSizes.of(source.config))
    check_components(args, architecture_for(args, source))
    if all(source.family.component_of(name) in args.freeze for name, _ in source.skeleton.named_parameters()):
        args.freeze = []  # Only an added head would train, and the check has none.
    processor = processor_for(args, source)
    processor.chat_template = processor.chat_template or miniature.TEMPLATE

    depth = 1 + min(args.recompute_num_layers or 1, 2)
    small = [min(layers, depth) for layers in stages]
    print(f"{source.name} on {args.world_size} CPU rank(s): {describe_layout(args, stages)}")
    print(f"shrunk to {sum(small)} narrow layers with random weights; generated data; fp32; {_STEPS} AdamW steps\n")
    if left_out := sorted(flag for flag in args.given if flag.startswith(_NOT_CHECKED)):
        print(f"It trains the whole model by cross-entropy alone, so it does not check: {' '.join(left_out)}\n")
    with tempfile.TemporaryDirectory(prefix="megamm-check-") as name:
        folder = Path(name)
        miniature.write_model(
            folder / "model",
            source,
            processor,
            sum(small),
            args.tensor_model_parallel_size,
            args.expert_model_parallel_size,
        )
        miniature.write_conversations(folder / "data.jsonl", source.family.modalities)
        samples = reference.prepare_samples(folder / "data.jsonl", Encoder(processor, source.family, source.skeleton))
        longest = max(sample["input_ids"].shape[1] for sample in samples)
        lines = _train(_miniature_flags(args, folder, small, longest), args.world_size, folder)

        report = Report()
        steps = reference.reference_steps(
            folder / "model",
            samples,
            [line["samples"] for line in lines],
            args.loss_normalization,
            lambda name: source.family.component_of(name) in args.freeze,
        )
        for line, (loss, gradients) in zip(lines, steps, strict=True):
            ours = load_file(folder / f"gradients{line['iteration']}.safetensors")
            report.add_step(line["loss"], loss, ours, gradients)
    print(report, flush=True)
    if failures := report.failures:
        raise UserError(f"this layout differs from plain Hugging Face, most in {failures[0]}. Do not train with it.")
    print("\nThis layout gives the numbers of plain Hugging Face.")


def _parse(argv: Sequence[str]) -> Namespace:
    def add_flags(parser: ArgumentParser) -> None:
        parser.usage = "megamm check --hf-model M [the flags of the training run] [--data-parallel-size N]"
        parser.description = __doc__
        parser.add_argument(
            "--data-parallel-size",
            type=int,
            metavar="N",
            help="Default: the smallest that exercises the flags.",
        )
        parser.set_defaults(seq_length=1, lr=1.0)

    args = parse_flags(argv, add_flags)
    args.train_iters, args.train_epochs = _STEPS, None
    args.given -= {flag for flag, group in HONOURED.items() if group == "checkpoints"} | _KEEP_FLAGS
    args.save = None
    check_flags(args)
    if args.data_parallel_size is None:
        shards = args.use_torch_fsdp2 or args.use_distributed_optimizer or args.overlap_grad_reduce
        args.data_parallel_size = 2 * args.num_distributed_optimizer_instances if shards else 1
        sharing = args.tensor_model_parallel_size * args.context_parallel_size
        args.data_parallel_size = (
            math.lcm(args.data_parallel_size * sharing, args.expert_model_parallel_size) // sharing
        )
    if args.data_parallel_size < 1:
        raise UserError(f"--data-parallel-size is {args.data_parallel_size}. It must be above 0.")
    pp = args.pipeline_model_parallel_size
    args.world_size = args.tensor_model_parallel_size * pp * args.context_parallel_size * args.data_parallel_size
    args.micro_batch_size = min(args.micro_batch_size, 2)
    args.global_batch_size = args.micro_batch_size * args.data_parallel_size * max(pp, 2)
    return args


def _miniature_flags(args: Namespace, folder: Path, stages: list[int], longest: int) -> list[str]:
    """The user's flags that shape the computation, with a model, data and an optimizer of our own."""
    flags = ["--hf-model", folder / "model", "--train-data-path", folder / "data.jsonl", "--no-shuffle"]
    flags += ["--seq-length", longest + 64, "--train-iters", _STEPS, "--num-workers", 0]
    flags += ["--lr", reference.LR, "--lr-decay-style", "constant", "--adam-eps", reference.EPSILON]
    flags += ["--weight-decay", 0, "--clip-grad", 0]
    flags += ["--metrics-file", folder / "metrics.jsonl", "--megatron-log", folder / "megatron.log"]
    if len(stages) > 1:
        flags += ["--pipeline-model-parallel-layout", layout_string(stages)]
    if args.overlap_grad_reduce:
        flags += ["--ddp-bucket-size", 10_000]  # several buckets, as the real model has
    for name in _KEPT_VALUES.split():
        if value := getattr(args, name):
            flags += [flag_for(name), *(value if isinstance(value, list) else [value])]
    return [*map(str, flags), *sorted(args.given.intersection(_KEPT_SWITCHES.split()))]


_KEPT_VALUES = """
    tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size cp_comm_type
    expert_model_parallel_size num_distributed_optimizer_instances micro_batch_size global_batch_size freeze
    loss_normalization recompute_granularity recompute_method recompute_num_layers recompute_modules
"""
_KEPT_SWITCHES = """
    --sequence-parallel --use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward --use-distributed-optimizer
    --overlap-grad-reduce --overlap-param-gather --recompute-activations --no-packing --trust-remote-code
"""


def _train(flags: list[str], ranks: int, folder: Path) -> list[dict]:
    train = functools.partial(pretrain_vlm.main, flags, callbacks=[GradientRecorder(folder, range(1, _STEPS + 1))])
    codes = run_ranks(train, ranks, folder, multiprocessing.get_context("fork"))
    for rank, code in enumerate(codes):
        if code != 0:
            output = (folder / f"rank{rank}.log").read_text()
            cause = output.partition("error: ")[2].strip() or f"rank {rank} ended with code {code}"
            raise UserError(f"the run failed: {cause}")
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
