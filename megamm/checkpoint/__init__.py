"""Weights and training state on disk: Hugging Face folders and Megatron checkpoints, in and out."""
