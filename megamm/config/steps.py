"""The flags for a run's steps: how many and how large, their loss, and the update."""

import argparse
import math
from collections.abc import Iterator
from typing import Literal, get_args

from megamm.config import rules
from megamm.config.batch_sizes import read_schedule
from megamm.config.rules import ANY_MODEL, BELOW_ONE, CHECKED, NOT_NEGATIVE, POSITIVE, Condition, NoEffect, Range, needs
from megamm.config.section import Section, flag, megatron

Component = Literal["vision", "audio", "projector", "language"]
_PARTS = ", ".join(get_args(Component))
WITH_ADAM = Condition("needs --optimizer adam or muon", lambda c: c.optimizer.has_adam)
_WSD = needs("--lr-decay-style WSD")
_IN_STEPS = rules.excludes("--train-samples", "counts steps, and --train-samples packs. Give the schedule in samples")
_IN_PACKS = needs("--train-samples")
_NO_FRACTION = Condition("cannot be combined with --lr-warmup-fraction", lambda c: c.optimizer.warmup_fraction is None)
_RISING = rules.excludes("--weight-decay-incr-style constant", "needs --weight-decay-incr-style linear or cosine")


def _component_rate(text: str) -> tuple[str, float]:
    component, _, rate = text.partition("=")
    try:
        if component in get_args(Component) and 0 <= float(rate) < math.inf:
            return component, float(rate)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not PART=RATE with one of {_PARTS}")


# fmt: off
class StepFlags(Section, topic="steps", reach=ANY_MODEL):
    iters: int | None = megatron("* --train-iters N", "Steps in all, those before a resume included.", POSITIVE)
    epochs: int | None = flag("--train-epochs N", "In place of --train-iters: each sample N times.", POSITIVE)
    samples: int | None = megatron("--train-samples N", "In place of --train-iters: packs in all.", POSITIVE)
    batch_size_schedule: str | None = megatron("--step-batch-size-schedule TEXT",
        "In place of --global-batch-size: packs a step from so many tokens on, as in '0:256 2.5B:512'.",
        rules.excludes("--global-batch-size"))
    global_batch_size: int | None = megatron("* --global-batch-size N",
        "Packs a step. Default: one micro-batch a data-parallel rank.", POSITIVE)
    micro_batch_size: int = megatron("* --micro-batch-size N",
        "Packs that a rank runs at once. Default: 1, or several short ones.", POSITIVE, default=1)
    eval_interval: int | None = megatron("* --eval-interval N", "Validate every N steps. Default: only at the end.",
        POSITIVE)
    eval_iters: int | None = megatron("--eval-iters N", "Score only a set's first N steps; 0 for none. Default: all.",
        NOT_NEGATIVE)
    start_eval_at: int | None = megatron("--start-eval-at-iter N", "Leave out the periodic validations before step N.",
        NOT_NEGATIVE, NoEffect("without --eval-interval", lambda c: c.steps.eval_interval))
    manual_gc: bool = megatron("--manual-gc", "Turn Python's garbage collector off, which keeps ranks in step.")
    manual_gc_interval: int = megatron("--manual-gc-interval N",
        "Then collect every N steps. Default: only around validation.", NOT_NEGATIVE, needs("--manual-gc"), default=0)
    manual_gc_eval: bool = megatron("--no-manual-gc-eval", "Then do not collect around validation.",
        needs("--manual-gc"), dest="manual_gc_eval", default=True)
    empty_cache_level: int = megatron("--empty-unused-memory-level 0|1|2",
        "Empty the GPU's cache: 1 before the update, 2 also after it.", default=0)

    def problems(self, config: object) -> Iterator[str]:
        if [self.iters, self.epochs, self.samples].count(None) != 2:
            yield "give one of --train-iters and --train-epochs, or --train-samples."
        if self.batch_size_schedule is not None:
            read_schedule(self.batch_size_schedule)  # It refuses a bad one.


class OptimizerFlags(Section, topic="optimizer", reach=ANY_MODEL):
    lr: float = megatron("* --lr X", "The peak learning rate.", NOT_NEGATIVE, required=True)
    decay_style: str = megatron("* --lr-decay-style STYLE",
        "linear (the default), cosine, constant, inverse-square-root or WSD.", default="linear")
    warmup_iters: int = megatron("* --lr-warmup-iters N", "Steps of linear warm-up. Default: 0.", NOT_NEGATIVE,
        _NO_FRACTION, _IN_STEPS, default=0)
    warmup_samples: int = megatron("--lr-warmup-samples N", "The same, in packs.", NOT_NEGATIVE, _NO_FRACTION,
        _IN_PACKS, default=0)
    warmup_fraction: float | None = megatron("--lr-warmup-fraction X", "The same, as a share of the schedule.",
        NOT_NEGATIVE)
    warmup_init: float = megatron("--lr-warmup-init X", "The rate that the warm-up starts from. Default: 0.",
        NOT_NEGATIVE, NoEffect("without a warm-up", lambda c: c.optimizer.warms_up), default=0.0)
    min_lr: float = megatron("--min-lr X", "The rate that the decay ends at. Default: 0.", NOT_NEGATIVE, default=0.0)
    decoupled_lr: float | None = megatron("--decoupled-lr X", "The peak rate of the embedding and the head.",
        NOT_NEGATIVE)
    decoupled_min_lr: float | None = megatron("--decoupled-min-lr X", "Where theirs ends. Default: --min-lr.",
        NOT_NEGATIVE, Condition("needs --decoupled-lr", lambda c: c.optimizer.decoupled_lr is not None))
    decay_iters: int | None = megatron("--lr-decay-iters N", "The step that the decay ends at. Default: the last.",
        POSITIVE, _IN_STEPS)
    decay_samples: int | None = megatron("--lr-decay-samples N", "The same, in packs.", POSITIVE, _IN_PACKS)
    wsd_decay_style: str = megatron("--lr-wsd-decay-style STYLE",
        "exponential (the default), linear, cosine or minus_sqrt.", _WSD, default="exponential")
    wsd_decay_iters: int | None = megatron("--lr-wsd-decay-iters N", "How many steps WSD's final decay takes.",
        POSITIVE, _WSD, _IN_STEPS)
    wsd_decay_samples: int | None = megatron("--lr-wsd-decay-samples N", "The same, in packs.", POSITIVE, _WSD,
        _IN_PACKS)
    weight_decay: float = megatron("* --weight-decay X", "Decoupled under Adam. Default: 0.01.", NOT_NEGATIVE,
        NoEffect("beside --start-weight-decay", lambda c: c.optimizer.weight_decay_style == "constant"), default=0.01)
    weight_decay_style: str = megatron("--weight-decay-incr-style STYLE", "constant (the default), linear or cosine.",
        default="constant")
    start_weight_decay: float | None = megatron("--start-weight-decay X", "Where a rising weight decay starts.",
        _RISING)
    end_weight_decay: float | None = megatron("--end-weight-decay X", "Where it ends.", _RISING)
    clip_grad: float = megatron("* --clip-grad X", "The largest gradient norm; 0 for no clipping. Default: 1.",
        NOT_NEGATIVE, default=1.0)
    name: str = megatron("--optimizer adam|muon|sgd", "Default: adam, which is AdamW.",
        Range("{} is not supported. Use adam, muon or sgd", lambda x: x in ("adam", "muon", "sgd")), default="adam")
    adam_beta1: float = megatron("--adam-beta1 X", "Default: 0.9.", BELOW_ONE, WITH_ADAM, default=0.9)
    adam_beta2: float = megatron("--adam-beta2 X", "Default: 0.999.", BELOW_ONE, WITH_ADAM, default=0.999)
    adam_eps: float = megatron("--adam-eps X", "Default: 1e-8.", POSITIVE, WITH_ADAM, default=1e-8)
    sgd_momentum: float = megatron("--sgd-momentum X", "Default: 0.9.", NOT_NEGATIVE, needs("--optimizer sgd"),
        default=0.9)
    freeze: tuple[Component, ...] = flag("--freeze PART", f"Parts that do not train: {_PARTS}.", CHECKED, default=(),
        extend=True)
    component_lr: tuple[tuple[str, float], ...] = flag("--component-lr PART=LR",
        "The peak learning rate of a part, such as vision=2e-6.", default=(), parse=_component_rate, extend=True)
    no_weight_decay: tuple[str, ...] = flag("--no-weight-decay GLOB",
        "Globs, parts of names or module classes, besides norms and biases.", default=(), extend=True)

    @property
    def has_adam(self) -> bool:
        """Under Muon, AdamW takes all that is not a matrix."""
        return self.name != "sgd"

    @property
    def warms_up(self) -> bool:
        return bool(self.warmup_iters or self.warmup_samples or self.warmup_fraction)

    @property
    def decoupled_floor(self) -> float:
        return self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr

    def problems(self, config: object) -> Iterator[str]:
        if self.decoupled_lr is not None and self.decoupled_floor > self.decoupled_lr:
            yield (f"--decoupled-lr {self.decoupled_lr} is below the {self.decoupled_floor} that it would end at. "
                   "Give a lower --decoupled-min-lr.")
        for name, rate in (("--min-lr", self.min_lr), ("--lr-warmup-init", self.warmup_init)):
            if rate > self.lr:
                yield f"{name} {rate} is above --lr {self.lr}. Lower it."
        start, end = self.start_weight_decay, self.end_weight_decay
        if self.weight_decay_style != "constant" and (start is None or end is None or not 0 <= start <= end):
            yield "--weight-decay-incr-style needs --start-weight-decay, and an --end-weight-decay no smaller."


class LossFlags(Section, topic="objective", reach=ANY_MODEL):
    normalization: Literal["token", "sample", "sqrt", "micro-batch"] = flag("--loss-normalization UNIT",
        "What counts equally: token (the default), sample, sqrt or micro-batch.", CHECKED, default="token")
    train_on_prompt: bool = flag("--train-on-prompt", "Supervise all text, not only replies. Media is never.", CHECKED)
    task_flag: str = flag("--task", "What the model learns.", CHECKED, default="causal-lm")  # Read `Config.task`.
    per_token: bool = megatron("--calculate-per-token-loss", "Always on; see --loss-normalization.")
    balance_coefficient: tuple[float, ...] | None = megatron("--moe-aux-loss-coeff X",
        "The weight of the experts' balance loss. Default: the model's.", CHECKED,
        Range("takes one number, of 0 or more", lambda x: len(x) == 1 and 0 <= x[0] < math.inf))
