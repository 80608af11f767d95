"""`--skip-train`: a training command, less all that trains or that writes where its run does."""

import bisect
from collections.abc import Callable

from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from megamm.compat.validation import score_only
from megamm.config import Config
from megamm.flags.review import Review, with_any_rate_and_length, without_flags
from megamm.storage import as_path, is_same_path, retries
from megamm.training.feed import Feed
from megamm.training.stages.sequence import Parse

from megatron.training.callbacks import Callback, CallbackContext

# These are all that a validation reads of the sections that `_for_training` lists.
_KEPT = """
    --load --ckpt-step --pretrained-checkpoint --finetune --freeze --global-batch-size --micro-batch-size --eval-iters
    --metrics-file --megatron-log --callbacks
"""
_ON_POLICY = {"--kd-on-policy", "--kd-max-new-tokens", "--kd-sample-temperature", "--kd-generate-rows"}
# These do nothing either, but stay in the configuration, as other flags may need them.
_IDLE = """
    --train-data-path --no-shuffle --use-distributed-optimizer --optimizer-cpu-offload --overlap-grad-reduce
    --overlap-param-gather --grad-reduce-in-bf16 --moe-router-enable-expert-bias --lora-dropout --merge-lora
"""


def review_without_training(config: Config, parse: Parse, say: Callable[[str], None]) -> Review:
    """Checks the whole command as training would, but for a missing rate or length, and then sets flags aside."""
    if not config.refusals and config.stages.changes and config.stages.number is None:
        config = parse([*config.argv, "--train-stage", str(_stage_that_was_saved(config))])
    review = Review.of_flags(with_any_rate_and_length(config))

    config, unused = review.config, _for_training(review.config)
    retries.set_timeout(config.data.storage_timeout)
    if _is_yet_to_start(config):
        say(f"notice: --load {config.checkpoints.load} has no checkpoint yet, so the starting weights are validated")
        unused.add("--load")
    idle = {*_IDLE.split(), *config.recompute.FLAGS, *config.offload.FLAGS}
    if given := sorted((unused - {"--load", *config.stages.FLAGS} | idle) & config.given):
        say(f"notice: --skip-train trains, saves and exports nothing, and leaves {' '.join(given)} unused")
    packs = config.global_batch_size if config.steps.batch_size_schedule else config.steps.global_batch_size
    values = {"train_iters": 1, "lr": 1.0, "global_batch_size": packs, "no_load_optim": True}
    review.config = without_flags(config, unused).with_values(**values)
    return review


class SkippedTraining(Callback):
    """Has the feed go on as after the last step. It must follow the run's state among the callbacks."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        score_only(feed.loaders)

    def on_data_init_start(self, context: CallbackContext) -> None:
        context.train_state.do_valid = "valid" in self._feed.loaders
        self._feed.end_training_at(context.train_state.iteration)
        self._feed.on_train_end(context)


def _for_training(config: Config) -> set[str]:
    """As in Megatron, the trackers get nothing either. They would go on with the curves of the checkpoint's run."""
    of_updates = config.optimizer, config.muon, config.moments, config.steps, config.stages, config.care
    sections = *of_updates, config.checkpoints, config.best, config.watching, config.profiling
    return {name for section in sections for name in section.FLAGS}.difference(_KEPT.split()) | _ON_POLICY


def _is_yet_to_start(config: Config) -> bool:
    """Says whether the command is one that starts or resumes, and would start."""
    flags = config.checkpoints
    if not flags.load or flags.step or not is_same_path(flags.load, flags.save):
        return False
    return find_checkpoint(as_path(flags.load)) is None and not (as_path(flags.load) / "config.json").exists()


def _stage_that_was_saved(config: Config) -> int:
    flags = config.checkpoints
    saved = find_checkpoint(as_path(flags.load), flags.step) if flags.load and not flags.finetune else None
    return max(1, bisect.bisect_left(config.stages.starts, saved.iteration if saved else 0))
