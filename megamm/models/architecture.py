"""The model that a run trains: the stock one, and what the run's flags add to it."""

import dataclasses
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from megamm.families.decoder_plan import DecoderPlan
from megamm.families.family import Family
from megamm.families.mixtures import Mixture, find_mixtures
from megamm.families.skeleton import DecoderSizes, build_skeleton, parameters_on_meta
from megamm.models.additions import Addition
from megamm.models.lora.adapter import Lora


@dataclass(frozen=True)
class Architecture:
    config: Any
    family: Family
    plan: DecoderPlan
    additions: tuple[Addition, ...] = ()
    lora: Lora | None = None
    added_rows: tuple[int, ...] = ()  # the ids of added tokens, which `config` has room for

    @functools.cached_property
    def sizes(self) -> DecoderSizes:
        sizes = dataclasses.replace(DecoderSizes.of(self.config), why_no_tp=self.plan.why_no_tp)
        if not sizes.experts:
            return sizes
        # Configs say in many ways which layers have experts, and the modules in one.
        experts = math.gcd(*(mixture.size for mixture in self.mixtures))
        return dataclasses.replace(sizes, experts=experts, expert_layers=len(self.mixtures))

    @functools.cached_property
    def mixtures(self) -> list[Mixture]:
        """The mixtures of experts in the skeleton's decoder."""
        return [mixture for mixture in find_mixtures(self.skeleton) if self.part_of(mixture.path) == "language"]

    @property
    def layers(self) -> str:
        """The path of the decoder's list of layers."""
        return self.family.own_forward.layers if self.family.own_forward else f"{self.family.decoder}.layers"

    @property
    def head(self) -> str:
        return next((one.path for one in self.additions if one.replaces_head), self.family.head)

    @property
    def has_language_head(self) -> bool:
        return self.head == self.family.head

    @property
    def is_frozen(self) -> bool:
        """Whether only added modules train, so that the stock model has no backward pass."""
        return any(one.freezes_model for one in self.additions)

    @property
    def learns_to_generate(self) -> bool:
        return self.has_language_head and not self.is_frozen

    @property
    def added_layers(self) -> int:
        return sum(one.layers for one in self.additions)

    @property
    def hf_class(self) -> str | None:
        """The name of the class as which the export loads, where that is not the source's."""
        return next(filter(None, (one.hf_class(self.config) for one in self.additions)), None)

    @functools.cached_property
    def base(self) -> "Architecture":
        """The frozen model on which LoRA or an added module trains. It is this very one if there is none."""
        if not (self.lora or self.is_frozen):
            return self
        return dataclasses.replace(self, lora=None, additions=tuple(x for x in self.additions if not x.freezes_model))

    def with_addition(self, addition: Addition) -> "Architecture":
        return dataclasses.replace(self, additions=(*self.additions, addition))

    @functools.cached_property
    def skeleton(self) -> Any:
        """The model without weights. All callers share it, so none may change it."""
        return self.build()

    @functools.cached_property
    def embedding(self) -> str:
        """The path of the token embedding."""
        embedding = self.skeleton.get_submodule(self.family.decoder).get_input_embeddings()
        return next(path for path, module in self.skeleton.named_modules() if module is embedding)

    @functools.cached_property
    def is_tied(self) -> bool:
        return self.skeleton.get_submodule(self.head).weight is self.skeleton.get_submodule(self.embedding).weight

    @property
    def head_table(self) -> str:
        """The path of the module whose weight the head uses. Where that is the embedding, the last stage keeps it."""
        return self.embedding if self.is_tied else self.head

    @property
    def token_tables(self) -> tuple[str, ...]:
        """The paths of the modules with a row for each token: the embedding, and a language head that is not tied."""
        return (self.embedding, self.head) if self.has_language_head and not self.is_tied else (self.embedding,)

    def build(self) -> Any:
        """Returns a new copy of the model, without weights."""
        model = build_skeleton(self.config)
        with parameters_on_meta():
            for addition in self.additions:
                model.add_module(addition.path, addition.build(model, self.family))
        if not self.has_language_head:
            model.set_submodule(self.family.head, nn.Identity())
        if self.lora:
            self.lora.attach(model)
        return model

    def takes_adapter(self, path: str) -> bool:
        """Says whether an adapter on this linear layer, or on these experts, would be run."""
        return True

    def is_added(self, name: str) -> bool:
        return any(name.startswith(f"{one.path}.") for one in self.additions)

    def part_of(self, name: str) -> str:
        return name.partition(".")[0] if self.is_added(name) else self.family.component_of(name)

    def trains(self, name: str, frozen: Collection[str]) -> bool:
        if self.is_frozen:
            return self.is_added(name)
        if name in self.family.fixed:
            return False
        lora = self.lora
        may_train = lora is None or name in lora.factors or name in lora.whole or name in lora.row_names
        return self.is_added(name) or (may_train and self.family.component_of(name) not in frozen)

    def trained(self, frozen: Collection[str]) -> list[str]:
        return [name for name, _ in self.skeleton.named_parameters() if self.trains(name, frozen)]
