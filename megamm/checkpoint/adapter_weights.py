"""The weights of a run with LoRA. It saves and exports the adapter alone, and reads the rest from its base."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from megamm.checkpoint.peft_format import peft_keys
from megamm.checkpoint.placement import Placement
from megamm.checkpoint.random_init import seed_for
from megamm.checkpoint.safetensors_folder import ADAPTER_FILE
from megamm.checkpoint.store import DTYPE_NAMES, Entry, TensorStore
from megamm.checkpoint.weights import Weights
from megamm.checkpoint.weights_on_top import WeightsOnTop
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.models.lora import by_expert
from megamm.parallel.pieces import Piece


@dataclass(frozen=True)
class StoredAdapter:
    store: TensorStore
    keys: dict[str, str]  # by the model's names


class AdapterWeights(WeightsOnTop):
    def __init__(self, base: Weights, architecture: Architecture, given: StoredAdapter | None, seed: int) -> None:
        assert architecture.lora is not None
        super().__init__(base, peft_keys(architecture))
        self._lora, self._given, self._seed = architecture.lora, given, seed
        self._tensors = architecture.skeleton.state_dict()
        tensors = {key: self._tensors[name] for name, key in self._keys.items()}
        self.entries = [Entry(key, ADAPTER_FILE, tuple(x.shape), DTYPE_NAMES[x.dtype]) for key, x in tensors.items()]
        if given is not None:
            shapes = {entry.key: entry.shape for entry in given.store.entries}
            for name, key in given.keys.items():
                if shapes[key] != (shape := tuple(self._tensors[name].shape)):
                    raise UserError(
                        f"{given.store.folder}: {key} has shape {shapes[key]}, but this model needs {shape}. "
                        "Use the model that the adapter was made for."
                    )

    def to_load(self, pieces: Mapping[str, Sequence[Piece]]) -> dict[str, list[Piece]]:
        own = {*self._lora.factors, *(self._given.keys if self._given else ())}
        from_base = self.base.by_key({name: held for name, held in pieces.items() if name not in own})
        return from_base | self.by_key({name: held for name, held in pieces.items() if name in own})

    def read(self, key: str, box: tuple[slice, ...]) -> torch.Tensor:
        if key not in self.placements:
            return self.base.read(key, box)
        name = self.placements[key].name
        if self._given is not None:
            return self._given.store.read(self._given.keys[name], box)
        factor = torch.zeros(self._tensors[name].shape)
        if self._lora.factors[name][1] == "A":  # by PEFT's rule
            generator = torch.Generator().manual_seed(seed_for(self._seed, name))
            factor.uniform_(-(factor.shape[1] ** -0.5), factor.shape[1] ** -0.5, generator=generator)
        return factor[box]

    def merged(self, trained: Callable[[str], torch.Tensor]) -> Iterator[torch.Tensor]:
        """The values of the base's entries, with the adapter added in. `trained` reads that by key."""
        for entry in self.base.entries:
            where = self.base.placements.get(entry.key)
            if where is None:
                yield self.base.carried[entry.key]
            elif where.name in self._keys:
                yield where.of(trained(self._keys[where.name]))
            elif where.name in self._lora.targets:
                yield self.base.read(entry.key, ()).float() + self._update(where, trained)
            else:
                yield self.base.read(entry.key, ())

    def _update(self, where: Placement, trained: Callable[[str], torch.Tensor]) -> torch.Tensor:
        a, b = (trained(self._keys[f"{where.name}_lora.{side}"]).float() for side in "AB")
        if self._tensors[where.name].ndim == 3:
            a, b = by_expert(a, b, self._lora.targets[where.name].rank)
        if where.expert is not None:  # without the other experts' products
            return where.of(b) @ a[where.expert] * self._lora.scale(where.name)
        return where.of(b @ a) * self._lora.scale(where.name)
