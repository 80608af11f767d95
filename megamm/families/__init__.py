"""The supported models. No other package names one. `__all__` is the public API of docs/extending.md."""

import functools
from importlib.metadata import entry_points
from operator import attrgetter
from typing import Any

from megamm.errors import UserError
from megamm.families import (
    decoders,
    gemma3,
    glm4v,
    hunyuan_vl,
    idefics3,
    internvl,
    lfm2_vl,
    llava,
    llava_onevision,
    moss_transcribe,
    qwen2_5_omni,
    qwen2_5_vl,
    qwen2_vl,
    qwen3_5,
    qwen3_omni_moe,
    qwen3_vl,
    text,
)
from megamm.families.conventions import infer_plan, unsupported_decoder
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.ends import with_ends
from megamm.families.family import COMPONENTS, Family, MediaPlan, Modality
from megamm.families.grid import positions as mrope_positions
from megamm.families.inference import infer_family, plan_by_processing
from megamm.families.skeleton import build_skeleton

__all__ = ["DecoderPlan", "Family", "MediaPlan", "Modality", "mrope_positions", "plan_by_processing", "register"]

FAMILIES = {
    model_type: family
    for family in (
        idefics3.FAMILY,
        idefics3.WITH_VIDEO,
        gemma3.FAMILY,
        glm4v.FAMILY,
        hunyuan_vl.FAMILY,
        internvl.FAMILY,
        lfm2_vl.FAMILY,
        llava.FAMILY,
        llava_onevision.FAMILY,
        moss_transcribe.FAMILY,
        qwen2_vl.FAMILY,
        qwen2_5_vl.FAMILY,
        qwen3_vl.FAMILY,
        qwen3_5.FAMILY,
        *qwen2_5_omni.FAMILIES,
        *qwen3_omni_moe.FAMILIES,
        text.FAMILY,
    )
    for model_type in family.model_types
}
DECODER_PLANS = {model_type: plan for plan in decoders.PLANS for model_type in plan.model_types}
_REGISTERED: set[str] = set()


def register(*descriptions: Family | DecoderPlan) -> None:
    """Registers each description in place of what megamm, or an installed package, says of its model types."""
    _register_installed()
    for description in descriptions:
        _add(description)


def _add(description: Family | DecoderPlan) -> None:
    if not isinstance(description, Family | DecoderPlan):
        raise UserError(f"{description!r} is neither a Family nor a DecoderPlan, so it cannot be registered.")
    if isinstance(types := description.model_types, str):
        raise UserError(f"model_types is the string {types!r}. Give a tuple: ({types!r},).")
    if isinstance(description, DecoderPlan):
        DECODER_PLANS.update(dict.fromkeys(types, description))
        return
    if unknown := description.components.keys() - set(COMPONENTS):
        raise UserError(f"a family has the component {min(unknown)!r}. Use only: {', '.join(COMPONENTS)}.")
    FAMILIES.update(dict.fromkeys(types, description))
    _REGISTERED.update(types)


@functools.cache
def _register_installed() -> None:
    for entry in entry_points(group="megamm.families"):
        try:
            _add(entry.load())
        except (ImportError, AttributeError, UserError) as error:
            raise UserError(f"the megamm.families entry point {entry.value} fails: {error}") from None


def family_for(config: Any) -> Family:
    _register_installed()
    if config.model_type not in FAMILIES:
        try:
            return infer_family(config)
        except UserError as error:
            raise UserError(unsupported(config, str(error))) from None
    family = FAMILIES[config.model_type]
    if config.model_type in _REGISTERED:
        _check_paths(family, build_skeleton(config))
    return family


def is_registered(config: Any) -> bool:
    """Says whether a user's script or an installed package describes the model."""
    _register_installed()
    return config.model_type in _REGISTERED


def unsupported(config: Any, reason: str) -> str:
    return (
        f"model type {config.model_type!r} is not supported: {reason}. Describe it as docs/extending.md shows, or "
        f"use one of: {', '.join(FAMILIES)}."
    )


def _check_paths(family: Family, model: Any) -> None:
    parts = (path for paths in family.components.values() for path in paths)
    for path in (family.backbone, family.decoder, family.head, *parts):
        try:
            attrgetter(path)(model)
        except AttributeError:
            raise UserError(f"its registered family names {path!r}, which {type(model).__name__} lacks.") from None


def plan_for(config: Any) -> DecoderPlan:
    _register_installed()
    text_config = config.get_text_config()
    if getattr(text_config, "use_bidirectional_attention", None):
        raise UserError("its config sets use_bidirectional_attention, which is not supported. Use a model without it.")
    # transformers 5.17 copies HunYuanVL's own model type into its text config. The class still has the decoder's.
    plan = DECODER_PLANS.get(text_config.model_type) or DECODER_PLANS.get(type(text_config).model_type)
    if plan is None:
        return infer_plan(config)
    is_capped = getattr(text_config, "final_logit_softcapping", None)
    if plan in decoders.PLANS and not is_capped:
        return plan
    try:
        return with_ends(plan, build_skeleton(config))
    except UserError as error:
        if is_capped:
            raise UserError(unsupported_decoder(config, str(error))) from None
        return plan  # A registered plan is taken at its word.
