"""The `Architecture` of a model that trains through its own `forward`. It takes its sizes from the modules."""

import functools
import inspect
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from megamm.families.mixtures import BIAS, is_experts
from megamm.families.skeleton import EXPERTS_PER_TOKEN, DecoderSizes, build_skeleton
from megamm.models.architecture import Architecture
from megamm.models.own_forward.rung import Rung
from megamm.models.own_forward.shared_weights import Slots, shared_slots


@dataclass(frozen=True)
class OwnForwardArchitecture(Architecture):
    rung: Rung | None = None  # once the trial has run, which needs the processor

    @property
    def proven(self) -> Rung:
        assert self.rung is not None, "the model has had no trial"
        return self.rung

    @functools.cached_property
    def embedding(self) -> str:
        assert self.family.own_forward is not None
        return self.family.own_forward.embedding

    @functools.cached_property
    def sizes(self) -> DecoderSizes:
        """The heads and the MLP's width only describe the model to Megatron and to the count of operations."""
        text, layers = self.config.get_text_config().to_dict(), self.skeleton.get_submodule(self.layers)
        hidden = self.skeleton.get_submodule(self.family.head).in_features

        def number(*names: str, otherwise: int) -> int:
            return next((text[name] for name in names if type(text.get(name)) is int and text[name]), otherwise)

        heads = number("num_attention_heads", "num_heads", "n_head", otherwise=hidden)
        experts = [mixture.size for mixture in self.mixtures]
        return DecoderSizes(
            layers=len(layers),
            hidden=hidden,
            intermediate=number("intermediate_size", otherwise=4 * hidden),
            heads=heads,
            kv_heads=number("num_key_value_heads", otherwise=heads),
            head_dim=number("head_dim", otherwise=max(1, hidden // heads)),
            vocabulary=len(self.skeleton.get_submodule(self.embedding).weight),
            experts=math.gcd(*experts),
            experts_per_token=number(*EXPERTS_PER_TOKEN, otherwise=1) if experts else 0,
            expert_layers=len(experts),
            splits_sequence=False,
        )

    @property
    def token_tables(self) -> tuple[str, ...]:
        """A language model may have further embeddings of each token, such as one for every layer."""
        further = (
            path
            for path, module in self.skeleton.named_modules()
            if isinstance(module, nn.Embedding) and len(module.weight) == self.sizes.vocabulary
            if self.family.component_of(path) == "language"
        )
        return tuple(dict.fromkeys((*super().token_tables, *further)))

    @functools.cached_property
    def in_fp32(self) -> frozenset[str]:
        """The parameters and buffers that stay in fp32 where transformers loads the model in bf16.

        The model's code counts on those types. The head is never among them, and a balancing bias always.
        """
        model = build_skeleton(self.config, torch.bfloat16)
        tensors = (*model.named_parameters(), *model.named_buffers())
        kept = "|".join([BIAS.pattern, *(glob.replace("*", ".*") for glob in model._keep_in_fp32_modules_strict)])
        names = {name for name, tensor in tensors if tensor.dtype == torch.float32 or re.search(kept, name)}
        names |= {name for name, (weight, _) in (self.lora.factors if self.lora else {}).items() if weight in names}
        return frozenset(name for name in names if not name.startswith(f"{self.head}."))

    @functools.cached_property
    def fixed(self) -> frozenset[str]:
        """The parameters that the model's own code keeps from training, such as a table of sinusoids."""
        return frozenset(name for name, parameter in self.skeleton.named_parameters() if not parameter.requires_grad)

    @functools.cached_property
    def shared_slots(self) -> Slots:
        return shared_slots(self.skeleton, self.layers)

    @property
    def shared_by_layers(self) -> str | None:
        """Names a parameter of a layer that another module has too, if there is one."""
        return self.shared_slots[0][0] if self.shared_slots else None

    @property
    def layers_are_apart(self) -> bool:
        """Whether each layer can be in a unit of FSDP of its own."""
        return self.proven.defers_layers and not self.shared_by_layers

    def trains(self, name: str, frozen: Collection[str]) -> bool:
        return name not in self.fixed and super().trains(name, frozen)

    def takes_adapter(self, path: str) -> bool:
        parent, _, name = path.rpartition(".")
        if is_experts(self.skeleton.get_submodule(path)):  # A tower's keep their own loop.
            return self.family.component_of(path) == "language" and (not self.rung or self.rung.dispatches_experts)
        return is_only_called(self.skeleton.get_submodule(parent), name) and self._peft_finds(path)

    def _peft_finds(self, path: str) -> bool:
        """PEFT puts an adapter's keys through the model's renaming rules, and only warns of those that they spoil."""
        key, leaf = f"{path}.lora_A.weight", path.rpartition(".")[2]
        return rename_source_key(key, self._renamings, [])[0].endswith(f".{leaf}.lora_A.weight")

    @functools.cached_property
    def _renamings(self) -> list[Any]:
        return [rule for rule in get_model_conversion_mapping(self.skeleton) if isinstance(rule, WeightRenaming)]


def keep_score_caps(model: Any) -> None:
    """transformers' default, SDPA, would silently drop a cap on the attention's scores."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.get_decoder().set_attn_implementation("eager")


def is_only_called(parent: nn.Module, name: str) -> bool:
    """Says whether the child is a plain linear layer whose weight the parent's code leaves alone."""
    kind: Any = type(parent)
    return type(getattr(parent, name)) is nn.Linear and name not in _weights_read_by(kind)


@functools.cache
def _weights_read_by(kind: Any) -> set[str]:
    """Reads the source, since a trial on a CPU does not reach the code that hands weights to a GPU's kernels."""
    methods = (method for base in kind.__mro__ if base is not nn.Module for method in vars(base).values())
    sources = [
        inspect.getsource(method)
        for method in methods
        if inspect.isfunction(method) and "init" not in method.__name__ and ".models." in (method.__module__ or "")
    ]
    return set(re.findall(r"self\.(\w+)\.(?:weight|bias)\b(?!\.dtype|\.device)", "\n".join(sources)))
