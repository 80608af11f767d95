"""Runs the user's layout on a miniature of their model, through the real `pretrain()`, beside plain HF."""

import functools
import json
import multiprocessing
import runpy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import megamm
from megamm.commands.check import miniature, reference
from megamm.commands.check.flags import STEPS, layout_flags, not_checked, parse_check_flags, passed_on
from megamm.commands.check.local_ranks import run_ranks
from megamm.commands.check.recorder import GradientRecorder
from megamm.commands.check.report import Report
from megamm.commands.main import main as megamm_command
from megamm.config import Config
from megamm.errors import UserError
from megamm.families.remembering import remembering
from megamm.flags.review import Review
from megamm.flags.taken import taken_notices
from megamm.objectives.objective import Objective, Setup
from megamm.objectives.plain.run import PlainRun
from megamm.objectives.registry import objective_for
from megamm.training.setup.layout_rules import layout_string
from megamm.training.setup.model import processor_for
from megamm.training.setup.recipe import reviewed_layout, reviewed_start
from megamm.training.setup.starting_point import find_model
from megamm.training.setup.towers import on_all_stages
from megamm.training.watching.summary import describe_layout, describe_towers

_MOST_MINIATURES = 3


@remembering()
def run(argv: Sequence[str]) -> None:
    torch.set_num_threads(1)  # The ranks are forked, and OpenMP's threads do not survive that.
    transformers.logging.disable_progress_bar()
    review = Review(parse_check_flags(argv))
    start = reviewed_start(review, find_model)
    source = start.source
    processor = review.required(lambda config: processor_for(config.processor, source), flags_stay=True)
    processor.chat_template = processor.chat_template or miniature.TEMPLATE
    objective = review.required(lambda config: objective_for(Setup(config, start, lambda: processor)))
    stages = reviewed_layout(review, objective, source.architecture.sizes)
    config = review.passed()
    for notice in taken_notices(config):
        print(f"notice: {notice}")

    depth = 1 + min(config.recompute.num_layers or 1, 2)
    small = [min(layers, depth) for layers in stages]
    print(f"{source.name} on {config.world_size} CPU rank(s): {describe_layout(config, stages)}")
    if towers := describe_towers(config, objective.architecture):
        print(f"towers: {towers}")
    if "rung" in objective.summary:
        print(objective.summary["rung"])
    copy = "a narrow copy" if source.family.own_forward else f"shrunk to {sum(small)} narrow layers"
    optimizer = "Muon" if config.optimizer.name == "muon" else "AdamW"
    print(f"{copy} with random weights; generated data; fp32; {STEPS} {optimizer} steps\n")
    if left_out := not_checked(config, objective.architecture):
        print(f"It does not check: {' '.join(sorted(left_out))}\n")
    report, other = _compare_steady(config, objective, small)
    print(report, flush=True)
    if failures := report.failures:
        raise UserError(f"this layout differs from {other}, most in {failures[0]}. Do not train with it.")
    print(f"\nThis layout gives the numbers of {other}.")


class _Unsteady(Exception):
    """A rounding error in the miniature's weights moves plain HF's own numbers beyond the limits."""


def _compare_steady(config: Config, objective: Objective, stages: list[int]) -> tuple[Report, str]:
    """Random weights may by chance put a value next to a jump in the gradient, as that of a square root at zero."""
    for seed in range(_MOST_MINIATURES):
        with tempfile.TemporaryDirectory(prefix="megamm-check-") as folder:
            try:
                return _compare(config, objective, stages, Path(folder), seed)
            except _Unsteady as error:
                if seed + 1 < _MOST_MINIATURES:
                    print(f"In miniature {seed + 1}, rounding alone changes {error} in plain HF. Trying another.\n")
    raise UserError(
        f"rounding alone moves plain Hugging Face's numbers beyond the limits in {_MOST_MINIATURES} miniatures, "
        "so this model cannot be checked. Compare a few steps of your layout with those of one rank."
    )


def _compare(config: Config, objective: Objective, stages: list[int], folder: Path, seed: int) -> tuple[Report, str]:
    """Returns the report, and what the layout was compared with."""
    conversations = miniature.write_conversations(folder / "chats.jsonl", objective.architecture)

    def label(*flags: object) -> None:
        words = ["label", "--data-path", folder / "chats.jsonl", "--data-cache-path", folder / "cache", *flags]
        _run_forked(functools.partial(megamm_command, list(map(str, words))), 1, folder)

    models = miniature.Miniatures(folder, config, objective, sum(stages), seed)
    plain = PlainRun(models.own, config.loss.normalization, models.other, label)
    for fill_in in objective.plain:
        fill_in(plain)
    rows = reference.write_rows(folder / "data.jsonl", conversations, plain)
    longest = max(sum(len(plain.model.encoder.encode(one.sample)) for one in sequences) for _, sequences in rows)

    models.try_for_all_ranks()
    flags = _miniature_flags(config, folder, plain, longest)
    if objective.architecture.family.own_forward:  # Its copy has a depth of its own.
        depth, chunks = plain.model.source.architecture.sizes.layers, len(stages)
        stages = [(depth + chunk) // chunks for chunk in range(chunks)]
        flags.append("--own-forward")
    layout = ["--pipeline-model-parallel-layout", layout_string(stages)] if len(stages) > 1 else []
    if on_all_stages(config, objective.architecture):  # The default follows the layers, of which the miniature has few.
        # All of a miniature's activations would fit. The real model's mostly do not, and its towers then run again.
        layout += ["--tower-placement", "all-stages", "--tower-memory", "0"]
    elif len(stages) > 1:
        layout += ["--tower-placement", "first-stage"]
    if config.sharding.overlap_grad_reduce:
        layout += ["--ddp-bucket-size", "10000"]  # several buckets, as the real model has
    if config.offload.layers:
        layout += ["--min-offloaded-tensor-size", "0"]  # or none of the miniature's tensors would go
    ours, rows_per_step = _train(flags + layout + passed_on(config, plain.flags), config.world_size, folder / "layout")
    if plain.loss is None:
        print(f"--task {config.task} has no plain loss. A fault that it has on one rank too goes unnoticed.\n")
        flags += passed_on(config, {*plain.flags, *layout_flags(config)})
        report, other = Report("1 rank's"), "the same objective on one rank"
        steps = iter(_train(flags, 1, folder / "one-rank")[0])
    else:
        report, other = Report(), "plain Hugging Face"
        steps = reference.plain_steps(plain, rows, rows_per_step, config, objective.architecture.head)
    for (loss, gradients), (wanted_loss, wanted_gradients) in zip(ours, steps, strict=True):
        was_right = not report.failures
        report.add_step(loss, wanted_loss, gradients, wanted_gradients)
        if objective.architecture.family.own_forward and was_right and report.failures:
            nudged_loss, nudged = reference.nudged_step(plain, rows, rows_per_step[: len(report.losses)])
            (rounding := Report()).add_step(nudged_loss, wanted_loss, nudged, wanted_gradients)
            if rounding.failures:
                raise _Unsteady(rounding.failures[0])
        if objective.architecture.family.own_forward or config.optimizer.name == "muon":
            # Both sides step from the same gradients. Adam magnifies rounding, until a ReLU in an unknown tower falls
            # otherwise, and so does Muon where a gradient is nearly singular.
            for name in gradients.keys() & wanted_gradients.keys():
                wanted_gradients[name].copy_(gradients[name])
    return report, other


def _miniature_flags(config: Config, folder: Path, plain: PlainRun, longest: int) -> list[str]:
    """A model, data and an optimizer of our own, and what the objective asks for."""
    flags = ["--hf-model", plain.model.folder, "--train-data-path", folder / "data.jsonl", "--no-shuffle"]
    flags += ["--seq-length", longest + 64, "--train-iters", STEPS, "--num-workers", 0]
    flags += ["--lr", reference.LR, "--lr-decay-style", "constant", "--adam-eps", reference.EPSILON]
    flags += ["--weight-decay", 0, "--clip-grad", 0, "--data-cache-path", folder / "cache"]
    flags += ["--micro-batch-size", config.steps.micro_batch_size, "--global-batch-size", config.global_batch_size]
    if config.optimizer.name == "muon":
        flags += ["--optimizer", "muon"]
    if config.loss.normalization == "micro-batch":  # so that the plain side knows each micro-batch's samples
        flags.append("--no-packing")
    flags += [word for name, value in plain.flags.items() if value is not None for word in (name, value)]
    return list(map(str, flags))


def _train(flags: list[str], ranks: int, folder: Path) -> tuple[list[reference.Step], list[int]]:
    """Returns the steps, and how many rows each had."""
    folder.mkdir()
    # By its path: Megatron-LM's root folder, which is often on the module path, has a script of the same name.
    main = runpy.run_path(str(Path(megamm.__file__).parent.with_name("pretrain_vlm.py")))["main"]
    flags = [*flags, "--metrics-file", str(folder / "metrics.jsonl"), "--megatron-log", str(folder / "megatron.log")]
    recorder = GradientRecorder(folder, range(1, STEPS + 1))
    _run_forked(functools.partial(main, flags, callbacks=[recorder]), ranks, folder)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = [(line["loss"], load_file(folder / f"gradients{line['iteration']}.safetensors")) for line in lines]
    return steps, [line["samples"] for line in lines]


def _run_forked(target: Callable[[], None], ranks: int, logs: Path) -> None:
    for rank, code in enumerate(run_ranks(target, ranks, logs, multiprocessing.get_context("fork"))):
        if code != 0:
            output = (logs / f"rank{rank}.log").read_text()
            cause = output.partition("error: ")[2].strip() or f"rank {rank} ended with code {code}"
            raise UserError(f"the run failed: {cause}")
