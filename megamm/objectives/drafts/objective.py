"""Turns the `--draft-*` flags, or a draft that is given or resumed, into the model, its batches and its loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from megamm.config import Config
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.losses.memory import one_slice_bytes
from megamm.models.architecture import Architecture
from megamm.models.streams import Needs
from megamm.objectives.distillation.flags import DistillationFlags
from megamm.objectives.distillation.objective import DIVERGENCE_BYTES, LOSS_FLAGS
from megamm.objectives.drafts.addition import DraftAddition
from megamm.objectives.drafts.blocks import AddBlocks
from megamm.objectives.drafts.first_values import describe_origin, origin_of
from megamm.objectives.drafts.flags import DraftFlags
from megamm.objectives.drafts.flops import DraftFlopCounter
from megamm.objectives.drafts.published_formats import NO_MASKS_IN_TRANSFORMERS, export_draft
from megamm.objectives.drafts.scoring import reported_names, score_draft, tokens_to_embed
from megamm.objectives.drafts.spec import DraftSpec, check_fits, default_taps, rope_theta_of
from megamm.objectives.drafts.stored_draft import StoredDraft, open_draft
from megamm.objectives.objective import Objective, Setup

_LAYERS, _BLOCK_SIZE = 5, 16
_DECAYS = {2: 1, 8: 4, 10: 5, 16: 7, 1024: 448}  # by block size; the middle three are the paper's


def draft(objective: Objective, setup: Setup) -> Objective:
    """Trains a draft on the frozen model. A checkpoint of one wins over `--draft-load` and `--draft-init`."""
    config, start, target = setup.config, setup.start, objective.architecture
    flags, kd = setup.flags(DraftFlags), setup.flags(DistillationFlags)
    if start.adapter and start.adapter.has_lora:
        raise UserError(
            f"{start.adapter.folder} holds a LoRA adapter. Merge it with `megamm export --merge-lora`, and give the "
            "result as --hf-model."
        )
    if start.adapter and start.resumed is None and (twice := config.given & {"--draft-load", "--draft-init"}):
        raise UserError(f"{min(twice)} gives the draft's start, and so does {start.adapter.folder}. Remove one.")
    flag, given = ("--load", start.adapter) if start.adapter else ("--draft-load", flags.load)
    stored = open_draft(flag, given, start.source) if given else None
    spec = _spec(config, target, setup.processor, stored)
    check_fits(spec, target.sizes, "Set --draft-taps to those.", "Set --draft-mask-token-id to one of them.")
    if spec.is_masked and flags.format == "transformers":
        raise UserError(NO_MASKS_IN_TRANSFORMERS)
    architecture = target.with_addition(DraftAddition(spec))
    origin = origin_of(architecture, stored, flag, copies_target=flags.init == "target")
    decay = flags.loss_decay or float(np.interp(spec.block_size, list(_DECAYS), list(_DECAYS.values())))
    lines = [
        f"{spec.sizes.layers} layer(s), blocks of {spec.block_size}, up to {flags.anchors} a sample, "
        f"taps {' '.join(map(str, spec.taps))}, mask token {spec.mask_token_id}",
        *_describe_masks(spec),
        *describe_origin(origin, architecture),
        *_describe_config(stored, spec),
    ]
    if spec.embedding_scale != 1:
        lines.append("vLLM and SGLang do not scale this target's embeddings for a draft, and will accept fewer tokens")
    return Objective(
        architecture=architecture,
        on_top=origin,
        # The target runs as it will in decoding, and the draft has no dropout.
        needs=Needs(spec.taps, tokens=functools.partial(tokens_to_embed, spec.mask_token_id), dropout=False),
        export=functools.partial(export_draft, layout=flags.format),
        encoder=objective.encoder,
        parts=(
            AddBlocks(
                spec.block_size, flags.anchors, decay, config.seed, tuple(mask.window for mask in spec.layer_masks)
            ),
        ),
        score=functools.partial(score_draft, kd),
        loss_flags=(*LOSS_FLAGS, "--draft-anchors", "--draft-loss-decay"),
        flops=functools.partial(DraftFlopCounter, spec, bool(kd.ratio)),
        loss_bytes=DIVERGENCE_BYTES if kd.ratio else functools.partial(one_slice_bytes, 1),
        summary={"draft": "\n".join(lines)},
        shown=("accepted_length", "distill_loss"),
        validated=reported_names(kd, spec.block_size),
        fewer_activations=("lower --draft-anchors",),
    )


def _describe_masks(spec: DraftSpec) -> list[str]:
    if not spec.is_masked:
        return []
    masks = (f"{mask.window or 'full'}{' causal' if mask.causal else ''}" for mask in spec.layer_masks)
    return [f"the layers' windows: {', '.join(masks)}"]


def _describe_config(stored: StoredDraft | None, spec: DraftSpec) -> list[str]:
    if stored and stored.borrowed_config:
        return [f"they have no config, so the settings are those of {stored.borrowed_config}"]
    if stored and stored.spec is None:
        return [
            f"they have no config: check the block size, taps and mask token above, and RoPE's base {spec.rope_theta:g}"
        ]
    return []


def _spec(config: Config, target: Architecture, processor: Callable[[], Any], stored: StoredDraft | None) -> DraftSpec:
    flags = config.of(DraftFlags)
    if stored is None or stored.spec is None:
        sizes, text, layers = target.sizes, target.config.get_text_config(), flags.layers or _LAYERS
        taps = stored.entries["fc.weight"].shape[1] // sizes.hidden if stored else layers
        inner = max(sizes.intermediate, 3 * sizes.hidden) if sizes.experts else sizes.intermediate  # One is narrow.
        widths = sizes.hidden, inner, sizes.heads, sizes.kv_heads, sizes.head_dim, sizes.vocabulary
        spec = DraftSpec(
            sizes=stored.sizes if stored else DecoderSizes(layers, *widths),
            target_layers=sizes.layers,
            taps=default_taps(sizes, taps),
            block_size=_BLOCK_SIZE,
            mask_token_id=_spare_token(processor().tokenizer, sizes.vocabulary),
            rope_theta=rope_theta_of(target.config),
            norm_eps=getattr(text, "rms_norm_eps", 1e-6),
            max_positions=getattr(text, "max_position_embeddings", config.data.seq_length),
        )
    else:
        spec = stored.spec
    embedding = target.skeleton.get_submodule(target.embedding)
    return dataclasses.replace(
        spec,
        sizes=dataclasses.replace(spec.sizes, layers=flags.layers or spec.sizes.layers),
        taps=tuple(sorted(set(flags.taps))) if flags.taps else spec.taps,  # as servers collect them
        block_size=flags.block_size or spec.block_size,
        mask_token_id=spec.mask_token_id if flags.mask_token_id is None else flags.mask_token_id,
        embedding_scale=float(getattr(embedding, "scalar_embed_scale", getattr(embedding, "embed_scale", 1))),
    )


def _spare_token(tokenizer: Any, vocabulary: int) -> int:
    """Picks a mask token. The padding's embedding is often zero, which RoPE cannot give a position."""
    taken = (None, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
    special = sorted((id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special), reverse=True)
    candidates = (tokenizer.mask_token_id, *special)
    return next((id_ for id_ in candidates if id_ not in taken and id_ < vocabulary), vocabulary - 1)
