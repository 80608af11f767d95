"""Measurements that the manual quotes. Run each from the root of the repository, with `python -m`."""
