"""Measurements of speed and memory. Run each from the root of the repository, with `python -m`."""
