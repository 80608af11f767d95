"""A flag that describes the model is taken if it is true of the model, and otherwise refused with both values."""

import pytest

from megamm.flags.parser import parse_flags
from megamm.flags.taken.disagreements import disagreements
from megamm.flags.taken.model_flags import MODEL_FLAGS
from megamm.hf.source import open_source
from tests.support.launch import words
from tests.support.tiny_models import save

YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"mscale": 0.7, "mscale_all_dim": 0.8, "beta_fast": 30.0, "beta_slow": 2.0}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}

# A model, changes to its config, flags that are true of it, and flags that are false.
CASES = [
    (
        "llama",
        {"attention_dropout": 0.25, "rope_parameters": LLAMA_3, "vocab_size": 320},
        """--num-layers 4 --encoder-num-layers 4 --hidden-size 32 --ffn-hidden-size 61 --num-attention-heads 4
        --group-query-attention --num-query-groups 2 --kv-channels 8 --vocab-size 320 --padded-vocab-size 320
        --make-vocab-size-divisible-by 64 --init-method-std 0.1 --attention-dropout 0.25 --hidden-dropout 0 --swiglu
        --normalization RMSNorm --norm-epsilon 1e-6 --disable-bias-linear --softmax-type vanilla
        --max-position-embeddings 2048 --position-embedding-type rope --use-rotary-position-embeddings
        --no-position-embedding --rotary-base 500000 --rotary-percent 1 --use-rope-scaling --rope-scaling-factor 8
        --rotary-seq-len-interpolation-factor 1""",
        """--num-layers 5 --hidden-size 64 --ffn-hidden-size 60 --num-attention-heads 8 --num-query-groups 4
        --kv-channels 16 --vocab-size 319 --make-vocab-size-divisible-by 128 --init-method-std 0.02
        --attention-dropout 0.0 --hidden-dropout 0.1 --squared-relu --quick-geglu --normalization LayerNorm
        --norm-epsilon 1e-5 --apply-layernorm-1p --add-qkv-bias --qk-layernorm --untie-embeddings-and-output-weights
        --position-embedding-type learned_absolute --rotary-base 10000 --rotary-percent 0.5 --num-experts 4
        --multi-latent-attention --window-size 11,0 --img-h 28 --moe-router-load-balancing-type aux_loss""",
    ),
    (
        "llava_qwen2",
        {},
        "--add-qkv-bias --disable-bias-linear --patch-dim 7 --img-h 28 --img-w 28",
        "--disable-bias-linear --patch-dim 14 --img-w 336 --use-rope-scaling",
    ),
    (
        "granite",
        {"num_key_value_heads": 4},
        "--add-qkv-bias --group-query-attention --num-query-groups 4",
        "--disable-bias-linear --group-query-attention --num-query-groups 8",
    ),
    ("stablelm", {}, "--normalization LayerNorm --rotary-percent 0.5", "--normalization RMSNorm --rotary-percent 1"),
    (
        "gemma2",
        {},
        "--apply-layernorm-1p --attn-logit-softcapping 0.5 --window-size 11,0 --window-attn-skip-freq 2",
        "--swiglu --openai-gelu --window-size 12,0 --window-attn-skip-freq 3",
    ),
    (
        "gpt_oss",
        {},
        """--quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 7 --softmax-type learnable
        --position-embedding-type yarn --moe-ffn-hidden-size 12 --moe-router-load-balancing-type none""",
        "--swiglu --disable-bias-linear --softmax-type vanilla --moe-router-pre-softmax",
    ),
    (
        "qwen3_moe",
        {"norm_topk_prob": False, "router_aux_loss_coef": 0.01},
        """--num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 13 --moe-layer-freq 1 --qk-layernorm
        --moe-router-score-function softmax --moe-router-pre-softmax --moe-router-load-balancing-type aux_loss
        --untie-embeddings-and-output-weights --swiglu""",
        """--num-experts 8 --moe-router-topk 1 --moe-ffn-hidden-size 61 --moe-layer-freq 2 --moe-shared-expert-gate
        --moe-router-score-function sigmoid --moe-router-load-balancing-type none""",
    ),
    (
        "deepseek_v3",
        {"rope_parameters": YARN},
        """--multi-latent-attention --q-lora-rank 20 --kv-lora-rank 12 --qk-head-dim 8 --qk-pos-emb-head-dim 4
        --v-head-dim 6 --qk-layernorm --moe-layer-freq [0]+[1]*3 --moe-shared-expert-intermediate-size 8
        --moe-router-score-function sigmoid --moe-router-num-groups 2 --moe-router-group-topk 1
        --moe-router-topk-scaling-factor 2.5 --moe-router-load-balancing-type seq_aux_loss --rope-type yarn
        --position-embedding-type rope --rotary-scaling-factor 4 --mscale 0.7 --mscale-all-dim 0.8 --yarn-beta-fast 30
        --yarn-beta-slow 2 --original-max-position-embeddings 64 --yarn-original-max-position-embeddings 64""",
        "--moe-layer-freq 1 --kv-lora-rank 512 --rope-type rope --moe-router-load-balancing-type sinkhorn",
    ),
    ("llama4_text", {}, "--no-rope-freq 4 --moe-layer-freq [0,1]*2", "--no-rope-freq 2 --moe-layer-freq 2"),
]


def refused(flags, model):
    return list(disagreements(parse_flags(words(flags)), model))


@pytest.mark.parametrize(("name", "changes", "true", "false"), CASES, ids=[case[0] for case in CASES])
def test_true_flags_are_taken_and_each_false_one_is_named(tiny, tmp_path, name, changes, true, false):
    model = open_source(str(save(name, tmp_path, **changes) if changes else tiny(name))).architecture
    assert refused(true, model) == []
    assert [text.split()[0] for text in refused(false, model)] == [word for word in words(false) if word in MODEL_FLAGS]


def test_a_model_with_linear_attention_is_read_from_its_config(tiny):
    model = open_source(str(tiny("qwen3_5_moe"))).architecture
    text = model.config.text_config
    flags = f"""
        --experimental-attention-variant gated_delta_net --attention-output-gate --apply-layernorm-1p
        --moe-shared-expert-gate --linear-conv-kernel-dim {text.linear_conv_kernel_dim}
        --linear-key-head-dim {text.linear_key_head_dim} --linear-value-head-dim {text.linear_value_head_dim}
        --linear-num-key-heads {text.linear_num_key_heads} --linear-num-value-heads {text.linear_num_value_heads}
        --linear-attention-freq {text.layer_types.index("full_attention") + 1} --position-embedding-type mrope
        --mrope-section {" ".join(map(str, text.rope_parameters["mrope_section"]))}
    """
    assert refused(flags, model) == []
    assert refused("--rotary-base 7 --swiglu --quick-geglu", model) == [
        f"--rotary-base is 7, and the model's config.json gives {text.rope_parameters['rope_theta']:.0f}. Correct or "
        "remove it.",
        "--quick-geglu asks for a gated MLP with quick GELU, and the model's config.json gives a gated MLP with SiLU. "
        "Remove it.",
    ]
