"""Adapters made by plain PEFT."""

import peft
import torch
from peft.tuners.lora import LoraLayer

from tests.support import oracle

DECODER = r".*language_model.*\.(\w+_proj|in_proj_\w+)"


def save_adapter(model, folder, **settings):
    """Neither factor is zero, so both get a gradient. Returns the PEFT model."""
    torch.manual_seed(3)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 2, "target_modules": DECODER, **settings}, init_lora_weights=False
    )
    adapted = peft.get_peft_model(oracle.load_model(model), config)
    adapted.save_pretrained(folder)
    return adapted


def load_adapter(model, folder):
    return peft.PeftModel.from_pretrained(oracle.load_model(model), folder, is_trainable=True)


def trained_parameters(adapted):
    """Under the names that megamm's gradients are recorded by."""
    names = {}
    for path, module in adapted.get_base_model().named_modules():
        if isinstance(module, LoraLayer):
            weight = f"{path.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}"
            names |= {getattr(module, f"lora_{side}").default.weight: f"{weight}_lora.{side}" for side in "AB"}
    return {
        names.get(parameter) or name.replace(".modules_to_save.default", ""): parameter
        for name, parameter in adapted.get_base_model().named_parameters()
        if parameter.requires_grad
    }
