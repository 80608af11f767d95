"""Where the oldest supported releases fall short. docs/limits.md lists each case."""

import contextlib

import pytest
import torch
import transformers


def needs_type(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")


@contextlib.contextmanager
def missed_by_torch_2_11(reason, applies=True):
    """Under that torch alone, a failed assertion within is reported as an expected failure."""
    try:
        yield
    except AssertionError:
        if applies and torch.__version__ < "2.12":
            pytest.xfail(f"torch 2.11 {reason}")
        raise
