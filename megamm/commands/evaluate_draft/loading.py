"""Opens the target, the draft and their processor."""

import dataclasses

import torch
from transformers import GenerationConfig

from megamm.checkpoint.downloads import local_model
from megamm.commands.evaluate_draft.decoding import ROLLS_BACK_STATES, Decoder
from megamm.commands.evaluate_draft.flags import EvaluationFlags
from megamm.data.encoding.encoder import Encoder
from megamm.errors import UserError
from megamm.hf.source import HFSource
from megamm.objectives.drafts.network import Draft
from megamm.objectives.drafts.spec import check_fits
from megamm.objectives.drafts.stored_draft import StoredDraft, open_draft
from megamm.replies.rows import say
from megamm.replies.settings import end_tokens
from megamm.replies.stock.model import load_model, open_weights
from megamm.training.setup.model import compute_dtype, processor_for


def open_whole_draft(flags: EvaluationFlags, source: HFSource) -> StoredDraft:
    sizes, remedy = source.architecture.sizes, "Give the target that it was made for as --hf-model."
    stored = open_draft("--draft", flags.draft, source)
    if stored.spec is None:
        raise UserError(f"--draft {flags.draft} has no config, which names its taps. Put its config.json beside it.")
    if stored.borrowed_config:
        say(f"notice: --draft {flags.draft} has no config, so the settings are those of {stored.borrowed_config}")
    if stored.made_for_layers not in (None, sizes.layers):
        raise UserError(f"--draft {flags.draft} is for {stored.made_for_layers} layers, not {sizes.layers}. {remedy}")
    if source.plan.linear_attention and not ROLLS_BACK_STATES:
        raise UserError("this release of transformers cannot roll back linear attention. Upgrade transformers.")
    # Others train on layers that deepstack adds to. Those are read here as transformers reads them.
    check_fits(stored.spec, dataclasses.replace(sizes, deepstack=0), remedy, remedy)
    shapes = {key: entry.shape for key, entry in stored.entries.items()}
    for key, tensor in _skeleton(stored).state_dict().items():
        if shapes.get(key) != tensor.shape:
            raise UserError(f"--draft {flags.draft} has no {key} of shape {tuple(tensor.shape)}. Export it again.")
    return stored


def open_encoder(flags: EvaluationFlags, source: HFSource, stored: StoredDraft) -> Encoder:
    """Prefers the processor that was exported with the draft, which has the settings that it was trained with."""
    own = ("processor_config.json", "preprocessor_config.json") if source.family.modalities else ("tokenizer.json",)
    holder = source
    if any((stored.store.folder / name).exists() for name in own):
        holder = dataclasses.replace(source, name=flags.draft, folder=local_model(stored.store.folder))
    return Encoder(processor_for(flags.inputs, holder), source.family, source.skeleton)


def load_decoder(
    flags: EvaluationFlags, source: HFSource, stored: StoredDraft, encoder: Encoder, device: torch.device
) -> Decoder:
    family, dtype = source.family, compute_dtype(flags.bf16)
    weights, _ = open_weights(source)
    target = load_model(source, weights, device, dtype, sharded=False)
    stops = end_tokens(source, encoder, with_eos=True)
    target.generation_config = GenerationConfig()  # With a published repetition penalty it would not be plain greedy.
    draft, entries = _skeleton(stored), stored.entries
    values = {key: stored.store.read(entries[key].key).to(device, dtype, copy=True) for key in draft.state_dict()}
    draft.load_state_dict(values, assign=True)
    owner, _, head = family.head.rpartition(".")
    decoder = target.get_submodule(family.decoder.removeprefix(f"{owner}."))
    return Decoder(target, decoder, target.get_submodule(head), draft, stops)


def _skeleton(stored: StoredDraft) -> Draft:
    assert stored.spec is not None
    with torch.device("meta"):
        return Draft(stored.spec)
