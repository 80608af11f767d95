"""The flags of a run that looks after itself. All are off by default."""

from megamm.config.rules import ANY_MODEL, NOT_NEGATIVE, POSITIVE, Condition, NoEffect, must_be, needs
from megamm.config.section import Section, flag, megatron

_GUARDED = Condition(
    "needs --grad-norm-skip-factor, --grad-norm-skip-threshold or --max-rollbacks", lambda c: c.care.guards_updates
)


# fmt: off
class CareFlags(Section, topic="steps", reach=ANY_MODEL):
    skip_factor: float = flag("--grad-norm-skip-factor X",
        "Skip a step whose norm is X times the recent ones, or not finite.",
        must_be("above 1, or 0 for none", lambda x: x == 0 or x > 1), default=0.0)
    # Under its own name, Megatron's optimizer would read the norm from the device, and skip on some ranks only.
    skip_threshold: float | None = flag("--grad-norm-skip-threshold X", "Skip one whose norm is above X.",
        must_be("above 0", lambda x: x > 0), dest="skipped_above_grad_norm")
    max_rollbacks: int = flag("--max-rollbacks N", "Go back to a checkpoint if the loss stays up, N times at most.",
        NOT_NEGATIVE,
        Condition("needs --save-interval", lambda c: c.checkpoints.save_interval or not c.care.max_rollbacks),
        NoEffect("beside --no-save-optim", lambda c: not (c.checkpoints.no_save_optim and c.care.max_rollbacks)),
        default=0)
    loss_rise: float = flag("--rollback-loss-rise X", "A loss is up when X above its recent level. Default: 1.",
        POSITIVE, needs("--max-rollbacks"), default=1.0)
    max_bad_steps: int = flag("--max-bad-steps N", "Skips or high losses before a rollback or an error. Default: 20.",
        must_be("2 or more", lambda x: x >= 2), _GUARDED, default=20)
    listed_steps: tuple[int, ...] = megatron("--iterations-to-skip STEP", "Pass over these steps and their rows.",
        must_be("steps, from 1 on", lambda steps: all(step > 0 for step in steps)), default=())
    names_ranks: bool = megatron("--log-straggler", "Name a rank that is slow or stuck, and its host.")
    replica_interval: int | None = megatron("--check-weight-hash-across-dp-replicas-interval N",
        "Every N steps, check that all copies of each weight agree.", POSITIVE)
    # fmt: on

    @property
    def guards_updates(self) -> bool:
        """Whether each step is judged before its update."""
        return bool(self.skip_factor or self.skip_threshold or self.max_rollbacks)
