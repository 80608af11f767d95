"""What must hold where one stage ends and the next begins."""

from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.config import Config
from megamm.errors import UserError

from megatron.training.global_vars import get_signal_handler

_MOST_STAGES = 100  # A stage's number travels in an exit code.


def check_stages_fit(config: Config) -> None:
    starts, checkpoints = config.stages.starts, config.checkpoints
    if starts[-1] >= (config.steps.iters or 0):
        raise UserError(
            f"--train-stages has a stage after step {starts[-1]}, and --train-iters {config.steps.iters} counts the "
            "steps of all stages. Raise that, or remove the stage."
        )
    if len(starts) > _MOST_STAGES:
        raise UserError(
            f"--train-stages has {len(starts)} stages. Join some, so that there are {_MOST_STAGES} at most."
        )
    if not checkpoints.save or checkpoints.no_save_optim:
        raise UserError(
            "a stage of --train-stages starts from the checkpoint of the one before it. Give --save, without "
            "--no-save-optim."
        )


def check_resumes_within_stage(config: Config, resumed: Checkpoint | None) -> None:
    stages, done = config.stages, resumed.iteration if resumed else 0
    if stages.number is None:
        return
    check_stages_fit(config)
    if done < stages.start or done > (stages.end or done):
        raise UserError(
            f"--train-stage {stages.number} takes steps {stages.start + 1} to {stages.end or config.steps.iters}, and "
            f"this run would go on with step {done + 1}. Check --load, or leave --train-stage out."
        )


def next_stage_is_due(config: Config, was_stopped: bool) -> bool:
    """Every rank must call it, once `pretrain()` has ended. A signal may have come since the stage's last step."""
    if config.stages.end is None or was_stopped:
        return False
    return not (config.checkpoints.exit_on_signal and any(get_signal_handler().signals_received()))


def late_parts(config: Config, resumed: Checkpoint | None) -> dict[str, int]:
    """Returns, for each part that began to train in a later stage, the optimizer's steps before that."""
    if resumed is None or config.checkpoints.no_load_optim or not (saved := resumed.manifest["optimizer"]):
        return {}
    late = dict(saved.get("late_parts", {}))
    if config.stages.begins_after(resumed.iteration):
        late |= dict.fromkeys(saved.get("frozen", ()), saved["steps"])
    return {part: steps for part, steps in late.items() if part not in config.optimizer.freeze}
