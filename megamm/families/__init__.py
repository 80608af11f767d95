"""The supported models. No other package names one."""

from typing import Any

from megamm.errors import UserError
from megamm.families import (
    decoders,
    gemma3,
    glm4v,
    hunyuan_vl,
    idefics3,
    internvl,
    llava,
    qwen2_5_omni,
    qwen2_5_vl,
    qwen2_vl,
    qwen3_5,
    qwen3_omni_moe,
    qwen3_vl,
)
from megamm.families.conventions import infer_plan
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.family import Family

FAMILIES = {
    model_type: family
    for family in (
        idefics3.FAMILY,
        idefics3.WITH_VIDEO,
        gemma3.FAMILY,
        glm4v.FAMILY,
        hunyuan_vl.FAMILY,
        internvl.FAMILY,
        llava.FAMILY,
        qwen2_vl.FAMILY,
        qwen2_5_vl.FAMILY,
        qwen3_vl.FAMILY,
        qwen3_5.FAMILY,
        *qwen2_5_omni.FAMILIES,
        *qwen3_omni_moe.FAMILIES,
    )
    for model_type in family.model_types
}
DECODER_PLANS = {model_type: plan for plan in decoders.PLANS for model_type in plan.model_types}


def family_for(model_type: str | None) -> Family:
    if model_type not in FAMILIES:
        raise UserError(f"model type {model_type!r} is not supported. Use one of: {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]


def plan_for(config: Any) -> DecoderPlan:
    return DECODER_PLANS.get(config.get_text_config().model_type) or infer_plan(config)
