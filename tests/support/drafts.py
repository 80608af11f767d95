"""A draft run one block at a time by transformers' class or z-lab's. The reference imports nothing from megamm."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import MuseGlimmerAssistantModel

_ZLAB = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}


def load_draft(folder):
    draft, info = MuseGlimmerAssistantModel.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return draft, {f"draft.{_ZLAB.get(name, name)}": parameter for name, parameter in draft.named_parameters()}


def load_z_lab_draft(folder):
    """z-lab's own class, which has sliding and causal layers."""
    dflash = pytest.importorskip("dflash.model", reason="install it with: pip install --no-deps dflash")
    draft, info = dflash.DFlashDraftModel.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return draft, {f"draft.{name}": parameter for name, parameter in draft.named_parameters()}


def run_block(draft, embeddings, context):
    if isinstance(draft, MuseGlimmerAssistantModel):
        return draft(embeddings, context, use_cache=False).last_hidden_state
    positions = torch.arange(context.shape[1] + embeddings.shape[1])[None]
    return draft(positions, noise_embedding=embeddings, target_hidden=context)


def blocks_of(target, draft, sample):
    """For each supervised token: its place, its block's logits, and the target's logits for the whole sample."""
    config, ids = draft.config, sample["input_ids"][0]
    with torch.no_grad():
        inputs = {name: value for name, value in sample.items() if name != "labels"}
        output = getattr(target, "thinker", target)(**inputs, output_hidden_states=True, use_cache=False)
        context = torch.cat([output.hidden_states[tap + 1] for tap in config.target_layer_ids], -1)
    for anchor in (sample["labels"][0] != -100).nonzero()[:, 0].tolist():
        block = torch.tensor([[ids[anchor], *[config.mask_token_id] * (config.block_size - 1)]])
        hidden = run_block(draft, target.get_input_embeddings()(block), context[:, :anchor])
        yield anchor, target.get_output_embeddings()(hidden[0]).double(), output.logits[0].double()


def draft_losses(target, draft, samples, decay, ratio=0.0, temperature=1.0):
    """With every supervised token as an anchor."""
    slots = []
    for sample in samples:
        labels = sample["labels"][0].tolist()
        for anchor, logits, known in blocks_of(target, draft, sample):
            for slot, label in enumerate(labels[anchor + 1 : anchor + len(logits)], 1):
                if label != -100:
                    own, other = ((x / temperature).log_softmax(0) for x in (logits[slot], known[anchor + slot - 1]))
                    ce, kl = -logits[slot].log_softmax(0)[label], F.kl_div(own, other, reduction="sum", log_target=True)
                    slots.append((slot, math.exp(-(slot - 1) / decay), ce, kl, int(logits[slot].argmax()) == label))
    total = sum(weight for _, weight, *_ in slots)
    ce, kl = (sum(row[1] * row[column] for row in slots) / total for column in (2, 3))
    losses = {"loss": (1 - ratio) * ce + ratio * temperature**2 * kl, "ce_loss": ce}
    losses |= {"distill_loss": kl} if ratio else {}
    losses["accuracy"] = sum(row[4] for row in slots) / len(slots)
    for number in range(1, draft.config.block_size):
        right = [row[4] for row in slots if row[0] == number]
        losses[f"accuracy_slot_{number}"] = sum(right) / len(right)
    return losses
