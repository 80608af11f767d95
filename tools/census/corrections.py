"""Where a model type's class defaults cannot be built, lack what published models set, or make media too large."""

from dataclasses import replace
from typing import Any

from tools.census.correction import Correction


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def _mrope(*sections: int, **rope: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **rope}}


def _image_codes(config: Any, tokenizer: Any) -> None:
    config.vocabulary_map = tokenizer.get_vocab()


def _offsets_after_the_text(config: Any, tokenizer: Any) -> None:
    config.image_token_offset = config.text_config.output_vocab_size = config.text_config.vocab_size
    config.audio_token_offset = config.image_token_offset + config.vision_config.codebook_size
    config.text_config.vocab_size = config.audio_token_offset + config.audio_config.codebook_size


def _media_ids_last(config: Any, tokenizer: Any) -> None:
    config.vision_config.vocab_offset = tokenizer.eoi_token_id
    config.vision_config.vocab_size = 2
    config.audio_config.vocab_offset = tokenizer.eoa_token_id
    config.audio_config.vocab_size = config.text_config.vocab_size - tokenizer.eoa_token_id
    config.text_config.vocab_size_per_layer_input = tokenizer.eoi_token_id


def _pad_after_the_codes(config: Any, tokenizer: Any) -> None:
    config.audio_bos_token_id = config.codebook_vocab_size - 1
    config.audio_pad_token_id = config.vocab_size + config.num_codebooks * config.codebook_vocab_size


def _few_patches(config: Any, tokenizer: Any) -> None:
    """The processor overrides its image processor's number, and only the tokenizer's settings override that."""
    tokenizer.init_kwargs["max_patches"] = 16


def _indicators(config: Any, tokenizer: Any) -> None:
    config.visual_indicator_token_ids = tokenizer.convert_tokens_to_ids(
        ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
    )


_QWEN2_ROPE = _mrope(16, 24, 24)
_QWEN3_ROPE = _mrope(24, 20, 20, mrope_interleaved=True)
_QWEN3_5_ROPE = _mrope(11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25)
_GLM_ROPE = _mrope(8, 12, 12, partial_rotary_factor=0.5)
_GROUPED = {"num_key_value_heads": 4}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_DEEPSEEK_V2 = {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1}
_GEMMA4_TEXT = {"final_logit_softcapping": 30.0, "num_kv_shared_layers": 12, "use_double_wide_mlp": True}
_LFM2_LAYERS = {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8}
_SHORT_WHISPER = {"audio_config.max_source_positions": 100}
_TWO_SECONDS = {"chunk_length": 2}

_QWEN3_VL = Correction(config={"text_config": _QWEN3_ROPE | _GROUPED}, like="qwen3_vl")
_QWEN3_5 = Correction(config={"text_config": _QWEN3_5_ROPE})
_GLM = Correction(
    config={"text_config": _GLM_ROPE},
    tokens={
        "image_start": "<|begin_of_image|>",
        "image_end": "<|end_of_image|>",
        "video_start": "<|begin_of_video|>",
        "video_end": "<|end_of_video|>",
    },
)
_GLM_MOE = _GLM_ROPE | {"head_dim": 128}
_SINGLE_FRAMES = Correction(image={"temporal_patch_size": 1})
_CLIP = Correction(processor={"num_additional_image_tokens": 1})
_INTERNVL = Correction(
    processor={"image_seq_length": 4},
    image={"max_patches": 2},
    tokens={"image": "<IMG_CONTEXT>", "context_image": "<IMG_CONTEXT>"},
)
_GEMMA4 = Correction(
    config={"text_config": _GEMMA4_TEXT, "vision_config": {"use_clipped_linears": True}, "audio_config": {}},
    image={"max_soft_tokens": 70},
    video={"num_frames": 2},
)
_MINICPM = Correction(image={"scale_resolution": 64, "max_slice_nums": 2}, tokens={"newline": "Ċ"})
_MOLMO = Correction(
    narrow={"vision_config.num_position_embeddings": 16},
    image={"max_crops": 2, "overlap_margins": [1, 1]},
    tokens={
        "image_patch": "<im_patch>",
        "image_start": "<im_start>",
        "image_end": "<im_end>",
        "low_res_image_start": "<low_res_im_start>",
        "frame_start": "<frame_start>",
        "frame_end": "<frame_end>",
    },
    placeholders={"image": "<|image|>", "video": "<|video|>"},
)
_PIXTRAL = Correction(image={"size": {"longest_edge": 84}})
_PALIGEMMA = Correction(image={"image_seq_length": 16}, kinds=["image"])
_BLIP = Correction(
    config={"num_query_tokens": 4},
    tokens={"image": "<image>", "video": "<video>"},
    tokens_are_attributes=False,
    placeholders={"image": "", "video": ""},
    kinds=["image"],
)
_GOT = Correction(tokens={"image": "<imgpad>"})
_OMNI = Correction(
    tokens={
        "vision_bos": "<|vision_start|>",
        "vision_start": "<|vision_start|>",
        "vision_eos": "<|vision_end|>",
        "audio_bos": "<|audio_start|>",
        "audio_eos": "<|audio_end|>",
    },
    placeholders={
        "image": "{vision_bos}{image}{vision_eos}",
        "video": "{vision_bos}{video}{vision_eos}",
        "audio": "{audio_bos}{audio}{audio_eos}",
    },
    audio={"chunk_length": 3},  # The longest sound of `megamm check` must fit.
)
_THINKER_2_5 = {"text_config": _QWEN2_ROPE, "vision_start_token_id": 0}
_THINKER_3 = {"text_config": _QWEN3_ROPE | {"head_dim": 128}, "vision_start_token_id": 0}
_WHISPER = Correction(narrow=_SHORT_WHISPER, audio=_TWO_SECONDS)
_GRANITE_SPEECH = Correction(
    config={
        "projector_config": {
            "model_type": "blip_2_qformer",
            "encoder_hidden_size": 1024,
            "hidden_size": 1024,
            "num_attention_heads": 16,
            "use_qformer_text_input": False,
        }
    }
)
_DEEPSEEK_OCR = Correction(
    narrow={"vision_config.sam_config.image_size": 128},
    image={"tile_size": 64, "max_patches": 2},
)
_IDEFICS3 = Correction(
    processor={"image_seq_len": 4},
    image={"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}},
    more_tokens=[f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
)

CORRECTIONS = {
    "apertus1p5": Correction(
        config={
            "vision_config": {"codebook_size": 32},
            "audio_config": {"codebook_size": 992},
            "audio_token_offset": 131304,
        },
        image={"size": {"min_pixels": 1024, "max_pixels": 4096}},
        finish=_offsets_after_the_text,
    ),
    "aria": Correction(
        config={"projector_patch_to_query_dict": {49: 8}},
        narrow={"vision_config.image_size": 980, "vision_config.patch_size": 140},
        processor={"size_conversion": {980: 8}},
    ),
    "audioflamingo3": _WHISPER,
    "aya_vision": Correction(
        processor={"img_size": 56, "patch_size": 28},
        image={"max_patches": 2},
        tokens={"image": "<|IMG_PATCH|>"},
        placeholders={"image": "<image>"},
    ),
    "blip-2": _BLIP,
    "chameleon": Correction(
        config={"vq_config": {"num_embeddings": 10, "resolution": 64}},
        processor={"image_seq_length": 16},
        tokens={"image": "<image>"},
        more_tokens=[f"IMGIMG{letter}Z" for letter in "ABCDEFGHIJ"],
        finish=_image_codes,
    ),
    "cohere2_vision": Correction(image={"max_patches": 2, "patch_size": 2}),
    "cohere_compass": Correction(
        config={
            "text_config": {
                "logit_scale": 0.5,
                "layer_types": ["sliding_attention", "full_attention"] * 20,
                "rope_parameters": {
                    "sliding_attention": _QWEN2_ROPE["rope_parameters"] | {"mrope_section": [22, 22, 20]},
                    "full_attention": None,
                },
            }
        },
        tokens={
            "image": "<|IMAGE_PAD|>",
            "video": "<|VIDEO_PAD|>",
            "vision_start": "<|VISION_START|>",
            "vision_end": "<|VISION_END|>",
        },
    ),
    "cosmos3_omni": _QWEN3_VL,
    "deepseek_ocr2": Correction(
        narrow={"vision_config.sam_config.image_size": 768, "vision_config.sam_config.window_size": 14},
        config={
            "text_config": _DEEPSEEK_V2 | {"mlp_layer_types": ["dense"] + ["sparse"] * 31},
            "vision_config": {
                "encoder_config": {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}
            },
        },
    ),
    "deepseek_vl": Correction(processor={"num_image_tokens": 16}),
    "deepseek_vl_hybrid": Correction(processor={"num_image_tokens": 16}),
    "dots3_note": _SINGLE_FRAMES,
    "emu3": Correction(
        config={"vq_config": {"codebook_size": 16}},
        image={"min_pixels": 256, "max_pixels": 1024},
        tokens={"image": "<image>"},
        more_tokens=["<|extra_200|>", *(f"<|visual token {code:06}|>" for code in range(16))],
        finish=_image_codes,
    ),
    "ernie4_5_vl_moe": Correction(
        config={"text_config": _mrope(22, 22, 20)}, video={"draw_on_frames": False, "min_frames": 2}
    ),
    "fast_vlm": Correction(
        config={
            "vision_config": {
                "model_type": "timm_wrapper",
                "architecture": "fastvit_mci3",
                "hidden_size": 128,
                "global_pool": "avg",
                "model_args": {"inference_mode": True, "layers": [1] * 5, "embed_dims": [16, 16, 32, 32, 64]},
            }
        },
        like="llava",
        processor={"patch_size": 64},
        image={"size": {"shortest_edge": 128}, "crop_size": _square(128)},
    ),
    "fuyu": Correction(
        image={"size": _square(120), "patch_size": _square(30)},
        words=["|SPEAKER|", "|NEWLINE|"],
        tokens_are_attributes=False,
        tokens={"image": "|SPEAKER|"},
        placeholders={"image": ""},
    ),
    "gemma3": Correction(
        config={"mm_tokens_per_image": 4},
        processor={"image_seq_length": 4},
        tokens={"image": "<|image|>"},
        placeholders={"image": "{boi}"},
    ),
    "gemma3n": Correction(
        config={
            "audio_soft_tokens_per_image": 16,
            "vision_soft_tokens_per_image": 4,
            "vision_config": {"model_args": {"channel_multiplier": 0.0625, "msfa_output_resolution": 2}},
        },
        image={"size": _square(64)},
        processor={"audio_seq_length": 16, "image_seq_length": 4},
        tokens={name: f"<|{name}|>" for name in ("boi", "boa", "eoi", "image", "eoa", "audio")},
        finish=_media_ids_last,
    ),
    "gemma4": _GEMMA4,
    "gemma4+26B-A4B": replace(
        _GEMMA4,
        config={
            "text_config": {
                "final_logit_softcapping": 30.0,
                "enable_moe_block": True,
                "num_experts": 128,
                "top_k_experts": 8,
                "moe_intermediate_size": 704,
                "hidden_size_per_layer_input": 0,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 2,
                "use_bidirectional_attention": "vision",
            },
            "vision_config": {"standardize": True},
        },
        kinds=["text", "image", "video"],
    ),
    "gemma4_unified": replace(_GEMMA4, config={"vision_config": {}, "audio_config": {}}),
    "git": Correction(kinds=["image"]),
    "glm46v": _GLM,
    "glm46v+moe": replace(_GLM, config={"text_config": _GLM_MOE | {"model_type": "glm4v_moe_text"}}),
    "glm4v": _GLM,
    "glm4v_moe": replace(_GLM, config={"text_config": _GLM_MOE}, like="glm4v"),
    "glm5_next": replace(_GLM, config={}, image={"min_image_tokens": 4, "max_image_tokens": 16}),
    "glm_ocr": replace(_GLM, config={"text_config": _QWEN2_ROPE | {"head_dim": 128}}, like="glm46v"),
    "glmasr": Correction(audio=_TWO_SECONDS),
    "glmga": replace(_GLM, classes={"processor": "Glm46VProcessor"}),
    "got_ocr2": replace(
        _GOT,
        narrow={
            "vision_config.image_size": 1024,
            "vision_config.window_size": 8,
            "vision_config.global_attn_indexes": [],
        },
    ),
    "granite4_vision": Correction(
        config={
            "downsample_rate": "1/2",
            "deepstack_layer_map": [[-2, 0], [-1, 3]],
            "spatial_target_layers": [12, 15, 18, 21],
        },
        processor={"downsample_rate": "1/2", "num_additional_image_tokens": 1},
    ),
    "granite_docling": Correction(
        processor={"image_seq_len": 1}, image={"max_patches": 2}, more_tokens=_IDEFICS3.more_tokens
    ),
    "granite_speech": _GRANITE_SPEECH,
    "granite_speech_plus": _GRANITE_SPEECH,
    "hunyuan_vl": Correction(
        config={"text_config": _mrope(16, 16, 16, 16) | {"head_dim": 128}},
        tokens={"im_start": "<|image_start|>", "im_end": "<|image_end|>"},
        placeholders={"image": "{image_start}{image}{image_end}"},
    ),
    "idefics": Correction(
        config={
            "use_resampler": True,
            "alpha_initializer": "ones",
            "perceiver_config": {"resampler_n_latents": 4},
            "freeze_text_layers": False,
            "freeze_vision_layers": False,
        },
        image={"image_size": 56},
        tokens={"image": "<image>"},
    ),
    "idefics2": Correction(config={"perceiver_config": {"resampler_n_latents": 4}}, processor={"image_seq_len": 4}),
    "idefics3": _IDEFICS3,
    "inkling2": Correction(image={"size": _square(40)}),
    "inkling2_loop": Correction(image={"size": _square(40)}),
    "inkling_mm_model": Correction(image={"size": _square(40)}),
    "instructblip": _BLIP,
    "instructblipvideo": replace(_BLIP, kinds=["video"]),
    "internvl": _INTERNVL,
    "internvl+gpt_oss": replace(_INTERNVL, config={"text_config": {"model_type": "gpt_oss"}}),
    "internvl+qwen3_moe": replace(_INTERNVL, config={"text_config": {"model_type": "qwen3_moe"}}),
    "janus": Correction(
        config={"vision_config": {"projection_dim": 4096}, "vq_config": {"num_embeddings": 32}},
        processor={"num_image_tokens": 16},
    ),
    "kimi_k25": Correction(
        placeholders={"image": "<|media_begin|>image<|media_content|>{image}<|media_end|>", "video": "{video}"}
    ),
    "kosmos-2": Correction(classes={"processor": "Kosmos2Processor"}, kinds=["image"]),
    "kosmos-2.5": Correction(
        config={"latent_query_num": 8},
        classes={"processor": "Kosmos2_5Processor"},
        processor={"num_image_tokens": 8},
        image={"patch_size": _square(16)},
        kinds=["image"],
        finish=_few_patches,
    ),
    "kyutai_speech_to_text": Correction(
        config={
            "num_codebooks": 4,
            "codebook_vocab_size": 33,
            "codec_config": {"model_type": "mimi", "num_quantizers": 4, "codebook_size": 32},
        },
        kinds=["audio"],
        finish=_pad_after_the_codes,
    ),
    "lfm2_vl": Correction(
        config={"text_config": _LFM2_LAYERS},
        image={"min_image_tokens": 4, "max_image_tokens": 16, "tile_size": 64, "max_tiles": 2},
    ),
    "lighton_ocr": _PIXTRAL,
    "llama4": Correction(
        config={"vision_config": {"hidden_size": 1408, "vision_output_dim": 4096}},
        image={"max_patches": 2},
        tokens={"image": "<|patch|>", "boi": "<|image_start|>", "eoi": "<|image_end|>"},
        placeholders={"image": "<|image|>"},
    ),
    "llava": _CLIP,
    "llava_next": _CLIP,
    "llava_next+granite": replace(_CLIP, config={"text_config": {"model_type": "granite"}}),
    "llava_next_video": _CLIP,
    "llava_onevision": Correction(processor={"num_image_tokens": 16}),
    "llava_onevision1_5": _SINGLE_FRAMES,
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": replace(_MINICPM, config={"text_config": _QWEN3_5_ROPE}),
    "mistral3": _PIXTRAL,
    "mistral3+ministral3": replace(_PIXTRAL, config={"text_config": {"model_type": "ministral3"}}),
    "mistral3+mistral4": replace(_PIXTRAL, config={"text_config": {"model_type": "mistral4"}}),
    "mistral_large4": _PIXTRAL,
    "molmo2": replace(_MOLMO, video={**_MOLMO.video, "do_rescale": True, "do_normalize": True}),
    "molmo3": _MOLMO,
    "muse_glimmer": Correction(tokens={"image": "<|patch|>"}),
    "musicflamingo": replace(_WHISPER, classes={"audio": "WhisperFeatureExtractor"}),
    "nemo_speechlm": Correction(config={"word_timestamp_config": {"vocab_size": 32, "blank_token_id": 31}}),
    "nemotron_h_omni": Correction(
        config={"audio_config": {"projection_hidden_size": 4096, "projection_bias": False}},
        image={"min_num_patches": 16, "max_num_patches": 64},
        video={"video_target_num_patches": 16, "norm_mean": [0.5] * 3, "norm_std": [0.25] * 3},
        classes={"audio": "ParakeetFeatureExtractor"},
    ),
    "ovis2": Correction(
        config={"hidden_size": 4096, "vision_config": {"hidden_stride": 2}},
        processor={"image_seq_length": 4},
        tokens={"image": "<IMG_ATOM>"},
        placeholders={"image": "<image>"},
        finish=_indicators,
    ),
    "ovis2_5": Correction(placeholders={"image": "{image}", "video": "{video}"}),
    "paddleocr_vl": Correction(config={"text_config": _QWEN2_ROPE}),
    "paligemma": _PALIGEMMA,
    "paligemma+gemma2": replace(
        _PALIGEMMA, config={"text_config": {"model_type": "gemma2"}, "projection_dim": 2304, "hidden_size": 2304}
    ),
    "perception_lm": Correction(
        config={
            "vision_config": {
                "model_type": "timm_wrapper",
                "architecture": "vit_pe_core_large_patch14_336",
                "model_args": {
                    "embed_dim": 64,
                    "depth": 2,
                    "num_heads": 2,
                    "img_size": [56, 56],
                    "ref_feat_shape": [4, 4],
                    "global_pool": "",
                    "use_post_transformer_norm": False,
                    "init_values": 0.1,
                },
            },
            "projector_pooling_ratio": 2,
        },
        processor={"patch_size": 14},
        image={"tile_size": 56, "max_num_tiles": 2, "size": _square(56)},
    ),
    "phi4_multimodal": Correction(narrow={"vision_config.image_size": 448}, image={"dynamic_hd": 1}),
    "pp_chart2table": replace(_GOT, narrow={"vision_config.image_size": 128}, placeholders={"image": "<imgpad>" * 4}),
    "qianfan_ocr": replace(_INTERNVL, placeholders={"image": "<image>"}),
    "qwen2_5_omni": replace(_OMNI, config={"thinker_config": _THINKER_2_5, "enable_audio_output": False}),
    "qwen2_5_omni_thinker": replace(_OMNI, config=_THINKER_2_5, like="qwen2_5_omni"),
    "qwen2_5_vl": Correction(config={"text_config": _QWEN2_ROPE}, narrow={"vision_config.window_size": 56}),
    "qwen2_audio": replace(_WHISPER, placeholders={"audio": "{audio_bos}{audio}{audio_eos}"}),
    "qwen2_vl": Correction(config={"text_config": _QWEN2_ROPE, "vision_config": {"hidden_size": 8192}}),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_omni_moe": replace(_OMNI, config={"thinker_config": _THINKER_3, "enable_audio_output": False}),
    "qwen3_omni_moe_thinker": replace(_OMNI, config=_THINKER_3, like="qwen3_omni_moe"),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen4": _QWEN3_5,
    "qwen4_exp": Correction(
        config={"text_config": _QWEN3_5_ROPE | _INDEXER | {"ple_layer_ids": [2], "eos_token_id": 0}}
    ),
    "qwen4_moe": _QWEN3_5,
    "smolvlm": replace(
        _IDEFICS3,
        tokens={
            "image": "<image>",
            "video": "<video>",
            "fake_image": "<fake_token_around_image>",
            "global_image": "<global-img>",
            "end_of_utterance": "<end_of_utterance>",
        },
    ),
    "step3p7": Correction(
        config={
            "text_config": {
                "sliding_window": 512,
                "layer_types": ["full_attention", "sliding_attention", "sliding_attention"] * 15,
                "num_sliding_attention_heads": 96,
            }
        },
        narrow={"vision_config.image_size": 112},
        image={"patch_size": 56},
        tokens={"image": "<im_patch>"},
    ),
    "unlimited_ocr": _DEEPSEEK_OCR,
    "video_llava": _CLIP,
    "vipllava": Correction(processor=_CLIP.processor | {"vision_feature_select_strategy": "default"}),
    "voxtral": Correction(config={"audio_token_id": 24}, tekken={"chunk_length_s": 30.0}),
    "voxtral_realtime": Correction(
        tekken={
            "transcription_format": "streaming",
            "transcription_delay_ms": 480,
            "streaming_look_ahead_ms": 2.5,
            "streaming_look_back_ms": 52.5,
            "streaming_n_left_pad_tokens": 4,
        },
        kinds=["audio"],
    ),
    # Text only.
    "bamba": Correction(config={"attn_layer_indices": [9, 18, 27]}),
    "dbrx": Correction(config={"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}}),
    "deepseek_v2": Correction(config=_DEEPSEEK_V2 | {"first_k_dense_replace": 1}),
    "dots1": Correction(
        config={"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1}
    ),
    "falcon_h1": Correction(
        config={
            "lm_head_multiplier": 0.5,
            "key_multiplier": 0.7,
            "mlp_multipliers": [0.8, 0.6],
            "ssm_multipliers": [0.9, 0.8, 0.7, 0.6, 0.5],
            "ssm_in_multiplier": 1.2,
            "ssm_out_multiplier": 0.8,
            "attention_out_multiplier": 0.9,
        }
    ),
    "gemma4_text": Correction(config=_GEMMA4_TEXT),
    "granitemoehybrid": Correction(
        config={"layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"] * 8}
    ),
    "lfm2": Correction(config=_LFM2_LAYERS),
    "lfm2_moe": Correction(config=_LFM2_LAYERS),
    "rwkv": Correction(narrow={"rescale_every": 2}),
}
