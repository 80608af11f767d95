"""A draft's config and tensor names in the two published layouts: z-lab's, and that of transformers."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from megamm.checkpoint.export.folder import export_model
from megamm.checkpoint.manifest import DRAFT_CONFIG
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.hf.hub import VOICES
from megamm.hf.store import Entry
from megamm.objectives.drafts.spec import DraftSpec, LayerMask

NO_MASKS_IN_TRANSFORMERS = (
    "--draft-format transformers: that class would not mask this draft's sliding or causal layers as they were "
    "trained. Use --draft-format z-lab."
)
_ASSISTANT = "muse_glimmer_assistant"
_FULL, _SLIDING = "full_attention", "sliding_attention"
_IN_TRANSFORMERS = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
_SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "intermediate": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}
# What other drafts may set, and the one value that megamm computes.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "shift_label": False,
    "markov_rank": 0,
    "logit_scale": 1,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "conv_kernel_size": 0,
}


def own_name(key: str) -> str:
    """Returns z-lab's name for a stored tensor. HunyuanOCR's trainer saves the draft as a part of a larger module."""
    key = key.removeprefix("draft_model.")
    return next((ours for ours, theirs in _IN_TRANSFORMERS.items() if theirs == key), key)


def is_draft_config(config: Any) -> bool:
    return isinstance(config, dict) and ("dflash_config" in config or "target_layer_ids" in config)


def spec_of(config: dict[str, Any], target: DecoderSizes) -> DraftSpec:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    values = {"rope_type": rope.get("type")} | config | rope | config.get("dflash_config", {})
    taps = tuple(map(int, values["target_layer_ids"]))
    if odd := [f"{key} {values[key]}" for key, only in _FIXED.items() if values.get(key) not in (None, only)]:
        raise UserError(f"has {odd[0]}, which megamm's drafts do not. Use another draft.")
    sizes: dict[str, Any] = {name: int(values[key]) for name, key in _SIZES.items()}
    if min(*sizes.values(), len(taps), int(values["block_size"]) - 1) < 1:
        raise ValueError("a size in it is too small")
    return DraftSpec(
        sizes=DecoderSizes(**sizes, vocabulary=target.vocabulary),
        target_layers=target.layers,
        taps=taps,
        block_size=int(values["block_size"]),
        mask_token_id=int(values["mask_token_id"]),
        rope_theta=float(values["rope_theta"]),
        norm_eps=float(values["rms_norm_eps"]),
        max_positions=int(values["max_position_embeddings"]),
        embedding_scale=float(values.get("input_embedding_scale", 1)),
        masks=_masks_of(values, sizes["layers"]),
    )


def _masks_of(values: dict[str, Any], layers: int) -> tuple[LayerMask, ...]:
    """Reads the layers' masks as vLLM does. z-lab's own code agrees, but knows neither `use_swa` nor `causal`."""
    kinds, is_assistant = values.get("layer_types"), values.get("model_type") == _ASSISTANT
    if not kinds:  # The classes' defaults.
        first_sliding = values.get("max_window_layers", 28) if values.get("use_sliding_window") else layers
        kinds = [_SLIDING if is_assistant or layer >= first_sliding else _FULL for layer in range(layers)]
    # In transformers' class a window's width depends on what its cache holds.
    if odd := [kind for kind in kinds if kind != _FULL and (is_assistant or kind != _SLIDING)]:
        raise UserError(f"has {odd[0]} layers, which megamm's drafts do not in this layout. Use another draft.")
    all_slide = bool(values.get("use_swa")) and _SLIDING not in kinds
    window = values.get("swa_window_size", values.get("sliding_window"))
    if (all_slide or _SLIDING in kinds) and not (type(window) is int and window > 0):
        raise UserError(f"has sliding layers, and {window} as their window. Set sliding_window in it.")
    causal = next((bool(values[key]) for key in ("is_causal", "causal") if values.get(key) is not None), None)
    return tuple(
        LayerMask(window if all_slide or kind == _SLIDING else None, kind == _SLIDING if causal is None else causal)
        for kind in kinds
    )


def _mask_settings(masks: Sequence[LayerMask]) -> dict[str, Any]:
    """Returns them in the keys that every client reads."""
    settings: dict[str, Any] = {"layer_types": [_SLIDING if mask.window else _FULL for mask in masks]}
    if window := max(mask.window or 0 for mask in masks):
        settings |= {"use_sliding_window": True, "sliding_window": window}
    if any(mask.causal != bool(mask.window) for mask in masks):  # Then one setting holds for all layers.
        settings["is_causal"] = masks[0].causal
    return settings


def write_draft_config(folder: Path, spec: DraftSpec, dtype: torch.dtype | None) -> None:
    """Writes z-lab's layout, whose readers look for the draft's own settings in one of two places."""
    own: dict[str, Any] = {"block_size": spec.block_size, "mask_token_id": spec.mask_token_id}
    own["target_layer_ids"] = spec.taps
    if spec.embedding_scale != 1:
        own["input_embedding_scale"] = spec.embedding_scale
    masks = _mask_settings(spec.layer_masks)
    older = {"causal": masks["is_causal"]} if "is_causal" in masks else {}  # for earlier releases of vLLM
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": str(dtype or torch.float32).removeprefix("torch."),
        **{key: getattr(spec.sizes, name) for name, key in _SIZES.items()},
        "vocab_size": spec.sizes.vocabulary,
        "hidden_act": "silu",
        "attention_bias": False,
        "attention_dropout": 0.0,
        "rms_norm_eps": spec.norm_eps,
        "rope_theta": spec.rope_theta,
        "max_position_embeddings": spec.max_positions,
        **masks,
        "tie_word_embeddings": False,
        "num_target_layers": spec.target_layers,
        **own,
        "dflash_config": own | older,
    }
    (folder / DRAFT_CONFIG).write_text(json.dumps(config, indent=2))


def export_draft(
    output: Path,
    describe: Callable[[Path], None],
    entries: Sequence[Entry],
    values: Iterator[torch.Tensor],
    dtype: str | None,
    layout: str | None,
) -> None:
    """Exports a draft. `describe` writes what a checkpoint holds; of the target's files, the processor's stay."""

    def describe_draft(folder: Path) -> None:
        describe(folder)
        config = json.loads((folder / DRAFT_CONFIG).read_bytes())
        for name in (DRAFT_CONFIG, "generation_config.json", VOICES):
            (folder / name).unlink(missing_ok=True)
        config = _for_transformers(config) if layout == "transformers" else config
        (folder / "config.json").write_text(json.dumps(config, indent=2))

    if layout == "transformers":
        entries = [dataclasses.replace(entry, key=_IN_TRANSFORMERS.get(entry.key, entry.key)) for entry in entries]
    export_model(output, describe_draft, entries, values, dtype)


def _for_transformers(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with every key stated, since the class's defaults are those of one published model."""
    if _SLIDING in config["layer_types"] or config.get("is_causal"):
        raise UserError(NO_MASKS_IN_TRANSFORMERS)
    dropped = ("dflash_config", "rope_theta", "attention_bias", "input_embedding_scale")
    return {key: value for key, value in config.items() if key not in dropped} | {
        "architectures": ["MuseGlimmerAssistantModel"],
        "model_type": _ASSISTANT,
        "rope_parameters": {"rope_type": "default", "rope_theta": config["rope_theta"]},
        "sliding_window": config["max_position_embeddings"],  # No layer uses it, but it must be a number.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
