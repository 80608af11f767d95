"""Everything between the command line and Megatron's `pretrain()`."""

from megamm.compat.output import hidden_import_warnings

with hidden_import_warnings():
    import megatron.training.training  # noqa: F401
