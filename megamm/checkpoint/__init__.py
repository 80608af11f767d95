"""Weights on disk: Hugging Face folders in and out."""
