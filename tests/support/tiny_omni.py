"""The omni models at tiny size, with a talker, saved under the keys of the published checkpoints."""

import re

import torch
import transformers as tf
from safetensors.torch import save_file

from megamm.families.skeleton import build_random
from tests.support.tiny_models.parts import EXPERTS, decoder_config, template, token_ids, tokenizer

_TOKENS = {
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "audio_token": "<|AUDIO|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}
_NARROW = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_SPEAKER = {**_NARROW, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 8}


def _thinker(processor_class, patch_size, vision, audio, text):
    tokens = tokenizer(["<|im_end|>", "<|im_start|>", *_TOKENS.values()], **_TOKENS)
    ids = token_ids(
        tokens,
        **{f"{kind}_token_id": f"<|{kind.upper()}|>" for kind in ("image", "video", "audio")},
        vision_start_token_id="<|vision_bos|>",
        audio_start_token_id="<|audio_bos|>",
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    ear = {"num_mel_bins": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24, "d_model": 16}
    thinker = {
        "text_config": decoder_config(tokens, 4, 2, **{"rope_parameters": rope, **text}),
        "vision_config": {**tower, **vision},
        "audio_config": {**ear, "output_dim": 32, "initializer_range": 0.1, **audio},
        "initializer_range": 0.1,
        **ids,
    }
    image, video = (f"<|vision_bos|><|{kind}|><|vision_eos|>" for kind in ("IMAGE", "VIDEO"))
    video += "{% elif part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    chat = template("", "<|im_start|>{{ message.role }}\n", image, "<|im_end|>\n", "<|im_start|>assistant\n", video)
    sizes = {"patch_size": patch_size, "size": {"shortest_edge": 56 * 56, "longest_edge": 140 * 140}}
    media = tf.Qwen2VLImageProcessor(**sizes), tf.Qwen2VLVideoProcessor(**sizes), tf.WhisperFeatureExtractor(16)
    return thinker, processor_class(*media, tokens, chat_template=chat)


def qwen2_5_omni(**decoder):
    vision = {"window_size": 56, "fullatt_block_indexes": [1]}
    thinker, processor = _thinker(tf.Qwen2_5OmniProcessor, 14, vision, {}, {"tie_word_embeddings": False, **decoder})
    dit = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8, "emb_dim": 8}
    dit |= {"num_embeds": 8, "enc_dim": 8, "enc_channels": [8, 8, 8, 8, 24], "enc_emb_dim": 8}
    vocoder = {"upsample_initial_channel": 4, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    vocoder |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3, 5]]}
    talker = {**_SPEAKER, "embedding_size": 32, "rope_parameters": thinker["text_config"]["rope_parameters"]}
    talker |= {name: 0 for name in dir(tf.Qwen2_5OmniTalkerConfig) if name.endswith("_token_id")}
    speech = {"talker_config": talker, "token2wav_config": {"dit_config": dit, "bigvgan_config": vocoder}}
    return tf.Qwen2_5OmniConfig(thinker_config=thinker, **speech), processor


def qwen3_omni_moe(**decoder):
    """The audio tower attends within two seconds, and convolves three chunks at a time."""
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    audio = {"downsample_hidden_size": 4, "n_window_infer": 200, "conv_chunksize": 3}
    thinker, processor = _thinker(tf.Qwen3OmniMoeProcessor, 16, vision, audio, {**EXPERTS, "head_dim": 8, **decoder})
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4}
    talker = {
        "text_config": {**_SPEAKER, **experts, "shared_expert_intermediate_size": 4},
        "code_predictor_config": {**_SPEAKER, "num_code_groups": 2},
        "num_code_groups": 2,
        "thinker_hidden_size": 32,
        "spatial_merge_size": 2,
    }
    vocoder = {**_NARROW, "num_key_value_heads": 1, "codebook_size": 8, "num_quantizers": 2, "decoder_dim": 4}
    speech = {"talker_config": talker, "code2wav_config": {**vocoder, "upsample_rates": [2], "upsampling_ratios": [2]}}
    return tf.Qwen3OmniMoeConfig(thinker_config={**thinker, "position_id_per_seconds": 13}, **speech), processor


BUILDERS = {"qwen2_5_omni": qwen2_5_omni, "qwen3_omni_moe": qwen3_omni_moe}


def save(name, folder, dtype=torch.float32, thinker_only=False, **decoder):
    config, processor = BUILDERS[name](**decoder)
    torch.manual_seed(0)
    model = build_random(config)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype)
    if thinker_only:
        model.thinker.save_pretrained(folder)
    else:
        config.dtype = dtype
        config.save_pretrained(folder)
        save_file(dict(_published(model.state_dict())), folder / "model.safetensors", {"format": "pt"})
    if name == "qwen2_5_omni" and not thinker_only:
        torch.save({"Chelsie": {"bos_token": 1, "cond": torch.randn(1, 8)}}, folder / "spk_dict.pt")
    processor.save_pretrained(folder)
    return folder


def _published(tensors):
    """The towers stand beside the decoder, and each expert has three tensors of its own."""
    for name, tensor in tensors.items():
        key = re.sub(r"^thinker\.model\.(?=visual|audio_tower)", "thinker.", name).replace(".language_model", "")
        block, fused, projection = key.partition(".experts.")
        if not fused:
            yield key, tensor.clone()
            continue
        names = ("gate_proj", "up_proj") if projection == "gate_up_proj" else ("down_proj",)
        for index, expert in enumerate(tensor):
            for part, weight in zip(names, expert.chunk(len(names)), strict=True):
                yield f"{block}.experts.{index}.{part}.weight", weight.clone()
