"""Weights and training state on disk: Hugging Face folders and Megatron checkpoints, in and out."""

from megamm.compat import megatron_import  # noqa: F401
