"""The command line: the flags of a training run, less those that it needs only to train, plus the cluster."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from megamm.config import Config
from megamm.config.rules import ANY_MODEL, BELOW_ONE, FRACTION, NOT_NEGATIVE, Condition, must_be, needs
from megamm.config.section import Changes, Section, flag
from megamm.flags.parser import read_flags
from megamm.flags.review import Review

_SEQ_LENGTH = 4096
_COUNT = must_be("above 0, and at most 100,000", lambda x: 0 < x <= 100_000)
MADE_UP = frozenset({"--samples-per-pack", "--media-share", "--media-spread", "--video-frames"})
_NO_ROWS = Condition(
    "makes packs up, and --sample-rows reads them from the data. Remove one",
    lambda c: "--sample-rows" not in c.given or not c.of(PlanFlags).sample_rows,
)
_IS_A_PAGE = Condition(
    "is {}. It must be an HTML file, whose name ends in .html",
    lambda c: str(c.of(PlanFlags).timeline).lower().endswith((".html", ".htm")),
)
_DESCRIPTION = f"""
Lists the layouts that fit, fastest first, with their memory and the flags to paste. Give it the flags or the --config
of the training run; --lr is not needed, and --seq-length is {_SEQ_LENGTH} unless given. It reads a sample of the data
if that is here, and otherwise makes packs up. Layout flags that you give stay as they are. A --draft-* flag plans for
pretrain_draft.py.
"""


# fmt: off
class PlanFlags(Section, topic="the plan", reach=ANY_MODEL):
    CHANGES = Changes(
        defaults={"--seq-length": _SEQ_LENGTH},
        usage="megamm plan --hf-model M [the flags of the training run] --gpus N --gpu-memory GB",
        description=_DESCRIPTION,
    )

    gpus: int = flag("--gpus N", "In all nodes together.", _COUNT, required=True)
    gpu_memory: float | None = flag("--gpu-memory GB", "Of one GPU, as its maker counts: 1 GB is 2^30 bytes.", _COUNT)
    gpus_per_node: int = flag("--gpus-per-node N", "Default: 8.", _COUNT, default=8)
    headroom: float = flag("--headroom X", "The share of memory to leave free. Default: 0.1.", BELOW_ONE, default=0.1)
    device_type: Literal["cuda", "cpu"] = flag("--device-type", "Of the ranks. Default: cuda.", default="cuda")
    sample_rows: int = flag("--sample-rows N", "How many rows of the data to read; 0 for none. Default: 1024.",
        NOT_NEGATIVE, default=1024)
    samples_per_pack: int | None = flag("--samples-per-pack N",
        "Make packs up: of so many samples of equal length, with one image each. Default: 4.",
        _COUNT, Condition("contradicts --no-packing. Remove one", lambda c: c.data.packing), _NO_ROWS)
    media_share: float = flag("--media-share X", "Of their tokens, on average; the rest is reply. Default: 0.5.",
        BELOW_ONE, _NO_ROWS, default=0.5)
    media_spread: float = flag("--media-spread X",
        "How much their media differs in size, from 0 (not at all) to 1 (as far as a sample allows). Default: 1.",
        FRACTION, _NO_ROWS, default=1.0)
    video_frames: int | None = flag("--video-frames N", "Their media is a video of N frames, in place of an image.",
        _COUNT, _NO_ROWS)
    top: int = flag("--top N", "How many layouts to list. Default: 10.", _COUNT, default=10)
    json: bool = flag("--json", "Print one JSON object, with each pipeline rank's bytes.")
    timeline: Path | None = flag("--timeline FILE", "Write an HTML page of one step: ranks against time.",
        _IS_A_PAGE, needs("--gpu-memory"))
    dry_run: bool = flag("--dry-run", "Build and run the layout as given, at true size on the meta device.")

    @property
    def usable_bytes(self) -> int:
        return int((self.gpu_memory or 0) * 2**30 * (1 - self.headroom))
# fmt: on


def parse(argv: Sequence[str]) -> Config:
    """The result holds the flags' refusals. `open_workload` raises them, with those of the model."""
    config = read_flags(argv, command=PlanFlags, any_task=True)
    lr, steps = config.optimizer.lr, config.steps
    config = config.with_values(lr=1.0 if lr is None else lr, train_epochs=None)
    review = Review.of_flags(config.with_values(train_iters=None if steps.samples else steps.iters or 1))
    review.refuse(*_problems(review.config))
    config = review.config
    steps, gpus = config.steps, config.of(PlanFlags).gpus
    if not steps.batch_size_schedule:
        config = config.with_values(global_batch_size=steps.global_batch_size or gpus * steps.micro_batch_size)
    return replace(config, world_size=gpus)


def _problems(config: Config) -> Iterator[str]:
    plan, data = config.of(PlanFlags), config.data
    if plan.gpu_memory is None and not plan.dry_run:
        yield "--gpu-memory is required. Give the GB of one GPU, such as 80."
    if plan.sample_rows and "--sample-rows" in config.given and not (data.train or data.to_split or data.mock):
        yield "--sample-rows needs the data. Give --train-data-path or --data-path, or remove it."
    if (
        config.steps.batch_size_schedule
        and (most := max(config.batch_sizes.still_to_come(0))) > config.global_batch_size
    ):
        yield (
            "a plan is for the last size of --step-batch-size-schedule, and here an earlier one needs more memory. "
            f"Give --global-batch-size {most} in its place."
        )
