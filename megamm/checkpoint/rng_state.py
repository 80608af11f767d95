"""One rank's random generators as plain tensors."""

import json
import random
from collections.abc import Callable

import numpy as np
import torch


def capture_rng(device: torch.device) -> dict[str, torch.Tensor]:
    name, keys, *rest = np.random.get_state()
    text = json.dumps({"python": random.getstate(), "numpy": [name, np.asarray(keys).tolist(), *rest]})
    states = {"torch": torch.get_rng_state(), "host": torch.tensor(list(text.encode()), dtype=torch.uint8)}
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states


def restore_rng(read: Callable[[str], torch.Tensor], device: torch.device) -> None:
    host = json.loads(read("host").numpy().tobytes())
    version, words, gaussian = host["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(host["numpy"]))
    torch.set_rng_state(read("torch"))
    if device.type == "cuda":
        torch.cuda.set_rng_state(read("cuda"), device)
