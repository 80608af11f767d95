"""Stock model and processor classes at tiny size, saved the way the published checkpoints are."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from megamm.families.skeleton import build_random
from tests.support.tiny_models import grids, sounds, text, tiles
from tests.support.tiny_models.parts import WORDS, tokenizer

__all__ = ["BUILDERS", "WORDS", "save", "tokenizer"]

BUILDERS = {
    "idefics3": tiles.idefics3,
    "smolvlm": tiles.smolvlm,
    "qwen2_5_vl": grids.qwen2_5_vl,
    "llava": tiles.llava,
    "llava_qwen2": lambda **decoder: tiles.llava("qwen2", **decoder),
    "llava_qwen3": lambda **decoder: tiles.llava("qwen3", **decoder),
    "llava_mistral": lambda **decoder: tiles.llava("mistral", sliding_window=12, **decoder),
    "gemma3": tiles.gemma3,
    "internvl": tiles.internvl,
    "llava_onevision": tiles.llava_onevision,
    "qwen2_vl": grids.qwen2_vl,
    "qwen3_vl": grids.qwen3_vl,
    "qwen3_vl_moe": grids.qwen3_vl_moe,
    "qwen3_5": grids.qwen3_5,
    "qwen3_5_moe": grids.qwen3_5_moe,
    "glm4v": grids.glm4v,
    "glm4v_moe": grids.glm4v_moe,
    "hunyuan_vl": grids.hunyuan_vl,
    "lfm2_vl": tiles.lfm2_vl,
    "cosmos3_omni": grids.cosmos3_omni,
    "moss_transcribe_diarize": sounds.moss_transcribe_diarize,
    "llama": text.llama,
    "qwen3_moe": text.qwen3_moe,
    **text.MECHANISMS,
    "llava_next": tiles.llava_next,
    "vipllava": tiles.vipllava,
    "mistral3": tiles.mistral3,
}


def save(name, folder, dtype=torch.float32, max_shard_size="1GB", **decoder):
    config, processor = BUILDERS[name](**decoder)
    torch.manual_seed(0)
    model = build_random(config)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    for key, buffer in model.named_buffers():
        if key.endswith("correction_bias"):
            buffer += 0.1 * torch.randn_like(buffer)
    # Left alone, save_pretrained would write the experts of these two in another layout than the published one.
    for key, parameter in model.named_parameters():
        if name == "qwen3_vl_moe" and ".experts." in key:
            parameter.data = parameter.data.mT.contiguous()
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=name != "qwen3_5_moe")
    if name in ("gemma3", "llava_onevision"):
        _rename(Path(folder), "vision_tower.", "vision_tower.vision_model.")
    processor.save_pretrained(folder)
    return folder


def _rename(folder, old, new):
    for path in folder.glob("*.safetensors"):
        tensors = {key.replace(old, new): tensor.clone() for key, tensor in load_file(path).items()}
        save_file(tensors, path, metadata={"format": "pt"})
    for path in folder.glob("*.index.json"):
        path.write_text(path.read_text().replace(old, new))
