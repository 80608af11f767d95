"""Looks at the weight files of a Hugging Face folder with the safetensors library alone."""

import torch
from safetensors.torch import load_file


def stored_tensors(folder):
    """By file and key."""
    return {(path.name, key): value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def assert_identical(folder, other):
    ours, theirs = stored_tensors(folder), stored_tensors(other)
    assert ours.keys() == theirs.keys()
    assert ours
    for place, wanted in theirs.items():
        assert (ours[place].dtype, ours[place].shape) == (wanted.dtype, wanted.shape), place
        assert torch.equal(ours[place].reshape(-1).view(torch.uint8), wanted.reshape(-1).view(torch.uint8)), place
