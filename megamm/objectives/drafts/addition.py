"""A draft as a module beside its frozen target: how it is built, cut over the ranks, and described."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from megamm.config.parallel import RecomputeFlags
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.family import Family
from megamm.families.skeleton import DecoderSizes
from megamm.models.additions import Addition
from megamm.models.layers.kernels import adapt_whole
from megamm.models.recompute import recompute_together
from megamm.objectives.drafts.network import Draft
from megamm.objectives.drafts.published_formats import write_draft_config
from megamm.objectives.drafts.spec import PATH, DraftSpec, LayerMask
from megamm.parallel.tensor import TensorSharder

# What a manifest holds. A field that is added to these classes later must not keep a stored draft from resuming.
_SIZES = ("layers", "hidden", "intermediate", "heads", "kv_heads", "head_dim", "vocabulary")
_FIELDS = ("target_layers", "block_size", "mask_token_id", "rope_theta", "norm_eps", "max_positions", "embedding_scale")


@dataclass(frozen=True)
class DraftAddition(Addition):
    spec: DraftSpec

    path = PATH
    freezes_model = True

    @classmethod
    def described_by(cls, fields: dict[str, Any]) -> Self:
        sizes = DecoderSizes(**{name: fields["sizes"][name] for name in _SIZES})
        masks = tuple(LayerMask(**mask) for mask in fields.get("masks", ()))
        return cls(
            DraftSpec(sizes, taps=tuple(fields["taps"]), masks=masks, **{name: fields[name] for name in _FIELDS})
        )

    def describe(self) -> dict[str, Any]:
        sizes = {name: getattr(self.spec.sizes, name) for name in _SIZES}
        fields = {name: getattr(self.spec, name) for name in _FIELDS}
        if self.spec.is_masked:
            fields["masks"] = [mask._asdict() for mask in self.spec.layer_masks]
        return {"draft": {"sizes": sizes, "taps": list(self.spec.taps), **fields}}

    def build(self, model: Any, family: Family) -> nn.Module:
        return Draft(self.spec)

    def parallelize(self, module: Any, sharder: TensorSharder, recompute: RecomputeFlags) -> None:
        """Cuts the layers. Sequence parallelism splits the context's tokens, and every rank has all slots."""
        adapt_whole(module)
        if sharder.group.size() > 1:
            of_slots = dataclasses.replace(sharder, sequence_parallel=False)  # It keeps the same records.
            for layer in module.layers:
                of_slots.shard_layer(layer, DecoderPlan(()), self.spec.sizes, regathers=False)
            if sharder.sequence_parallel:
                sharder.sum_gradients_of(module.fc)
                sharder.sum_gradients_of(module.hidden_norm)
        for group in recompute.runs(list(module.layers)):
            recompute_together(group)
        if "mlp" in recompute.selected:
            for layer in module.layers:
                recompute_together([layer.mlp])

    def slot_layers(self) -> DecoderSizes:
        return self.spec.sizes

    def write_files(self, folder: Path, config: Any) -> None:
        write_draft_config(folder, self.spec, config.dtype)
