"""Holds an inferred family to its model's own forward pass, on a narrow random copy, before anything trains.

A stage never calls that forward pass. It embeds, puts the features in place, runs the decoder causally and multiplies
by the head, as its plan says. Whatever else a model does, such as attending both ways, shows here as a difference.
"""

import copy
from typing import Any

import torch
from PIL import Image

from megamm.data.encoding.encoder import EncodedSample, Encoder
from megamm.data.sample import Media, Sample, Turn
from megamm.data.towers.tower_round import join_padded
from megamm.errors import UserError
from megamm.families import plan_for, unsupported
from megamm.families.narrowing import narrow
from megamm.families.remembering import describe_config, describe_processor, remembered
from megamm.families.skeleton import DecoderSizes, build_random, build_skeleton
from megamm.hf.source import HFSource
from megamm.hf.verify_decoder import trial_conditions
from megamm.losses.head import Head

_SMALL, _MOST_PARAMETERS = 20_000_000, 500_000_000
_TEXT = "What stands between the two doors?"


class WrongFamily(UserError):
    """The model's own `forward` does what its inferred family does not."""


@remembered(lambda source, processor: (source.name, describe_config(source.config), describe_processor(processor)))
def verify_family(source: HFSource, processor: Any) -> None:
    try:
        with trial_conditions():
            _compare(source, processor, _narrow_copy(source))
    except Exception as error:  # A model that departs from the conventions may fail in any way.
        known = isinstance(error, UserError)
        reason = (
            str(error) if known else f"a small copy of it fails on a trial sample ({type(error).__name__}: {error})"
        )
        raise WrongFamily(f"{source.name}: {unsupported(source.config, reason)}") from None


def _narrow_copy(source: HFSource) -> Any:
    """Returns a small random copy with a layer of each kind."""
    tables = sum(source.skeleton.get_submodule(path).weight.numel() for path in source.architecture.token_tables)
    is_small = source.skeleton.num_parameters() - tables < _SMALL  # as `megamm check`'s miniature is
    config = copy.deepcopy(source.config) if is_small else narrow(source.config)
    if build_skeleton(config).num_parameters() > _MOST_PARAMETERS:
        raise UserError("its sizes have unknown names, so no small copy of it can be tried")
    model = build_random(config, experts_implementation="eager").eval()
    for parameter in model.parameters():  # A gate of zero would hide its branch, and small logits a cap on them.
        parameter += 0.05 * torch.randn_like(parameter)
    model.get_submodule(source.family.head).weight *= 20
    return model


def _compare(source: HFSource, processor: Any, model: Any) -> None:
    sizes = [(120, 60), (64, 90)] if source.family.modalities else []
    images = [Image.fromarray(torch.randint(256, (*size, 3), dtype=torch.uint8).numpy()) for size in sizes]
    encoder = Encoder(processor, source.family, model)
    if images:
        question = Turn("user", (*(Media("image", image) for image in images), _TEXT))
        sample = encoder.encode(Sample((question, Turn("assistant", (_TEXT,)))))
        text = {"type": "text", "text": _TEXT}
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": [*({"type": "image", "image": image} for image in images), text]},
            {"role": "assistant", "content": [text]},
        ]
        inputs = encoder.template.process(messages).to(torch.float32)  # Some processors make bf16 pixels.
        if not torch.equal(inputs["input_ids"][0], sample.input_ids):
            raise UserError("its processor writes other tokens for an image in a conversation than for one alone")
    else:
        sample = encoder.encode(Sample((Turn("document", (_TEXT,)),)))
        inputs = {"input_ids": sample.input_ids[None]}
    weight, plan = model.get_submodule(source.family.head).weight, source.plan
    # The copy's cap is lower than the model's, so that it shows.
    plan = plan_for(model.config) if plan.logit_cap else plan
    head = Head(weight, range(len(weight)), scale=plan.logit_scale, cap=plan.logit_cap)
    wanted = model(**inputs, use_cache=False).logits[0]
    ours = head.logits(_as_a_stage(model, encoder, sample), slice(None))
    if wanted.shape != ours.shape or not (wanted - ours).norm() <= 1e-4 * wanted.norm():
        raise UserError(
            "its forward pass does more than run a causal decoder and a linear head on embeddings and image features"
        )


def _as_a_stage(model: Any, encoder: Encoder, sample: EncodedSample) -> torch.Tensor:
    family = encoder.family
    places = torch.cat([torch.empty(0, dtype=torch.long), *(item.tokens for item in sample.media)])
    hidden = model.get_input_embeddings()(sample.input_ids.index_fill(0, places, 0))  # [n, H]
    decoder, additions = model.get_submodule(family.decoder), []
    if sample.media:
        decoded = [encoder.media.tower_inputs(item.media, torch.float32) for item in sample.media]
        inputs = {name: join_padded([one[name] for one in decoded], 0) for name in decoded[0]}
        output = model.get_submodule(family.backbone).get_image_features(**inputs, return_dict=True)
        streams = [output.pooler_output]
        if DecoderSizes.of(model.config).deepstack:
            streams += output.deepstack_features
        features, *additions = (torch.cat([item.reshape(-1, hidden.shape[-1]) for item in items]) for items in streams)
        hidden[places] = features
    for layer, rows in zip(decoder.layers, additions, strict=False):
        layer.register_forward_hook(lambda layer, args, output, rows=rows: output.index_add(1, places, rows[None]))
    positions = encoder.positions(sample).unsqueeze(-2)
    return decoder(inputs_embeds=hidden[None], position_ids=positions, use_cache=False).last_hidden_state[0]
