"""Plain LoRA: a random adapter with the run's ranks and alphas, whose product is added to the stock weights."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrize

from megamm.checkpoint.weights.peft_format import peft_keys, write_config
from megamm.hf.safetensors_folder import ADAPTER_FILE
from megamm.models.architecture import Architecture
from megamm.models.lora.adapter import Lora
from megamm.objectives.plain.run import PlainRun


class _Update(nn.Module):
    """In PEFT's shapes, where a matrix is as one expert's. B is not zero, or A would get no gradient."""

    def __init__(self, weight: torch.Tensor, rank: int, scale: float, is_transposed: bool) -> None:
        super().__init__()
        *experts, outputs, inputs = (weight.mT if is_transposed else weight).shape
        self.rank, self.scale, self.product = rank, scale, "ore,eri->eio" if is_transposed else "ore,eri->eoi"
        self.A = nn.Parameter(0.05 * torch.randn(math.prod(experts) * rank, inputs), weight.requires_grad)
        self.B = nn.Parameter(0.05 * torch.randn(outputs, len(self.A)), weight.requires_grad)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        a, b = self.A.unflatten(0, (-1, self.rank)), self.B.unflatten(1, (self.rank, -1))
        return weight + self.scale * torch.einsum(self.product, b, a).reshape(weight.shape)


def plain_lora(stock: Architecture, real: Lora, run: PlainRun) -> None:
    hf, small = run.model.hf, run.model.source.architecture
    originals = _originals(small.skeleton.state_dict(), stock.skeleton.state_dict())
    targets = {name: real.targets[one] for name, ones in originals.items() for one in ones if one in real.targets}
    whole = frozenset(name for name, ones in originals.items() if name not in targets and real.whole & set(ones))
    stock_parameters, updates = dict(hf.named_parameters()), []
    for name, (rank, alpha) in targets.items():
        path, _, leaf = name.rpartition(".")
        scale = alpha / (math.sqrt(rank) if real.rank_stabilised else rank)
        update = _Update(stock_parameters[name], rank, scale, getattr(hf.get_submodule(path), "is_transposed", False))
        hf.get_submodule(path).add_module(f"{leaf}_lora", update)
        updates.append((hf.get_submodule(path), leaf, update))
    for module, leaf, update in updates:  # Only now, since a factor keeps the first of its names, which is megamm's.
        parametrize.register_parametrization(module, leaf, update)
    for name in (stock_parameters.keys() & originals.keys()) - whole:
        stock_parameters[name].requires_grad_(False)

    adapted = dataclasses.replace(small, lora=Lora(targets, whole, rank_stabilised=real.rank_stabilised))
    (folder := run.model.folder.with_name("adapter")).mkdir()
    write_config(folder, adapted, None)
    tensors = hf.state_dict()
    save_file({key: tensors[name] for name, key in peft_keys(adapted).items()}, folder / ADAPTER_FILE)
    run.flags |= dict.fromkeys(["--lora-rank", "--lora-alpha", "--lora-targets", "--lora-modules-to-save"])
    run.flags["--lora-load"] = folder


def _originals(small: Collection[str], real: Collection[str]) -> dict[str, list[str]]:
    """Returns the real tensors that each of the miniature's stands for: those of its kind, about as deep."""
    kind_of, originals = functools.cache(lambda name: re.sub(r"\.\d+\.", ".", name)), {}
    for name in small:
        few, many = ([one for one in names if kind_of(one) == kind_of(name)] for names in (small, real))
        start, stop = ((few.index(name) + edge) * len(many) / len(few) for edge in (0, 1))
        originals[name] = many[math.floor(start) : math.ceil(stop)]
    return originals
