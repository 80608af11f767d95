"""Train stock Hugging Face multimodal models inside Megatron's `pretrain()`.

The public API is what docs/extending.md lists. Everything else is internal.
"""

from megamm.errors import UserError

__version__ = "0.2.0"
__all__ = ["UserError", "__version__"]
