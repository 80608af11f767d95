"""Everything between the command line and Megatron's `pretrain()`."""

from megamm.compat.late_cuda import gpu_hidden_from_megatron
from megamm.compat.output import hidden_import_warnings

with hidden_import_warnings(), gpu_hidden_from_megatron():
    import megatron.training.training  # noqa: F401
