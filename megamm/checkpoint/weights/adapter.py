"""The weights of a run with LoRA. It saves and exports the adapter alone, and reads the rest from its base."""

from collections.abc import Callable

import torch

from megamm.checkpoint.weights.on_top import OnTop, WeightsOnTop
from megamm.checkpoint.weights.peft_format import peft_keys
from megamm.checkpoint.weights.placement import Placement
from megamm.checkpoint.weights.random_init import seed_for
from megamm.checkpoint.weights.whole import Weights
from megamm.errors import UserError
from megamm.hf.safetensors_folder import ADAPTER_FILE
from megamm.hf.store import DTYPE_NAMES, Entry
from megamm.models.architecture import Architecture
from megamm.models.lora.adapter import as_peft_sees, by_expert
from megamm.models.lora.token_rows import ROWS


class AdapterWeights(WeightsOnTop):
    def __init__(self, base: Weights, architecture: Architecture, origin: OnTop, seed: int) -> None:
        super().__init__(base, architecture, origin, seed)
        assert architecture.lora is not None
        self._lora, self._tensors = architecture.lora, architecture.skeleton.state_dict()
        self._skeleton = architecture.skeleton
        self._keys, self._own = peft_keys(architecture), {*self._lora.factors, *self._lora.row_names, *origin.keys}
        tensors = {key: self._tensors[name] for name, key in self._keys.items()}
        self.entries = [Entry(key, ADAPTER_FILE, tuple(x.shape), DTYPE_NAMES[x.dtype]) for key, x in tensors.items()]
        if origin.store is not None:
            shapes = {entry.key: entry.shape for entry in origin.store.entries}
            for name, key in origin.keys.items():
                if shapes[key] != (shape := tuple(self._tensors[name].shape)):
                    raise UserError(
                        f"{origin.store.folder}: {key} has shape {shapes[key]}, but this model needs {shape}. "
                        "Use the model that the adapter was made for."
                    )

    def first_value(self, name: str, box: tuple[slice, ...]) -> torch.Tensor:
        if self._origin.store is not None and name in self._origin.keys:
            return self._origin.store.read(self._origin.keys[name], box)
        if name in self._lora.row_names:
            return self._rows_of_base(name.removesuffix(f".{ROWS}"))[box]
        factor = torch.zeros(self._tensors[name].shape)
        if self._lora.factors[name][1] == "A":  # by PEFT's rule
            generator = torch.Generator().manual_seed(seed_for(self._seed, name))
            factor.uniform_(-(factor.shape[1] ** -0.5), factor.shape[1] ** -0.5, generator=generator)
        return factor[box]

    def merged(self, entry: Entry, trained: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """Returns the value of one of the base's entries, with the adapter added in. `trained` reads that by key."""
        where = self.base.placements.get(entry.key)
        if where is None:
            return self.base.carried[entry.key]
        if where.name in self._keys:
            return where.of(trained(self._keys[where.name]))
        value, table = self.base.read(entry.key, ()), where.name.removesuffix(".weight")
        if where.name in self._lora.targets:
            return value.float() + self._update(where, trained)
        if table in self._lora.token_rows:
            rows = trained(self._keys[f"{table}.{ROWS}"]).float()
            return value.float().index_copy(0, torch.tensor(self._lora.token_rows[table]), rows)
        return value

    def read_merged(self, key: str, box: tuple[slice, ...]) -> torch.Tensor:
        """Reads a key of the base, with the adapter's first values added in."""
        entry = next(entry for entry in self.base.entries if entry.key == key)
        return self.merged(entry, lambda own: self.first_value(self.placements[own].name, ()))[box]

    def merged_keys(self) -> list[str]:
        """Returns the keys of the base that the adapter changes."""
        names = {*self._keys, *self._lora.targets, *(f"{table}.weight" for table in self._lora.token_rows)}
        return [key for key, where in self.base.placements.items() if where.name in names]

    def _rows_of_base(self, table: str) -> torch.Tensor:
        weight, columns = f"{table}.weight", slice(0, self._tensors[f"{table}.weight"].shape[1])
        boxes = ((slice(row, row + 1), columns) for row in self._lora.token_rows[table])
        return torch.cat([self.base.read_by_name(weight, box).float() for box in boxes])

    def _update(self, where: Placement, trained: Callable[[str], torch.Tensor]) -> torch.Tensor:
        a, b = (trained(self._keys[f"{where.name}_lora.{side}"]).float() for side in "AB")
        if self._tensors[where.name].ndim == 3:
            a, b = by_expert(a, b, self._lora.targets[where.name].rank)
        if where.expert is not None:  # without the other experts' products
            return where.of(b) @ a[where.expert] * self._lora.scale(where.name)
        module = self._skeleton.get_submodule(where.name.rpartition(".")[0])
        return where.of(as_peft_sees(module, b @ a)) * self._lora.scale(where.name)
