import pytest
import torch
import transformers as tf

from megamm.families.narrowing import WINDOW, narrow
from tests.support.oldest import needs_type


def narrowed(model_type, **fields):
    return narrow(tf.AutoConfig.for_model(model_type, **fields))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma4_text", "gpt2", "gpt_oss", "jamba", "llama4_text"])
def test_a_narrow_copy_is_small_and_trains(model_type):
    config = narrowed(model_type, vocab_size=64, pad_token_id=0)
    with torch.device("meta"):
        weights = tf.AutoModelForCausalLM.from_config(config).named_parameters()
    assert sum(weight.numel() for name, weight in weights if "embed" not in name) < 2_000_000
    if hasattr(config, "vocab_size_per_layer_input"):
        config.vocab_size_per_layer_input = 64
    tokens = torch.arange(2 * WINDOW)[None]
    assert tf.AutoModelForCausalLM.from_config(config)(tokens, labels=tokens, use_cache=False).loss.isfinite()


def test_the_original_and_what_its_processor_relies_on_stay():
    config = tf.Qwen3VLConfig(quantization_config={"quant_method": "fp8"})
    before = config.to_dict()
    copy = narrow(config)
    assert config.to_dict() == before
    assert not hasattr(copy, "quantization_config")
    assert copy.image_token_id == config.image_token_id
    assert copy.text_config.vocab_size == config.text_config.vocab_size
    assert copy.vision_config.patch_size == config.vision_config.patch_size


def test_a_table_of_patch_positions_keeps_its_rows():
    sizes = {"text_config": {"hidden_size": 2816}, "vision_config": {"hidden_size": 1152}}
    assert narrowed("gemma4", **sizes).vision_config.position_embedding_size == 10240


def test_each_kind_of_layer_is_kept_with_its_own_settings():
    config = narrowed("gemma4_text", num_kv_shared_layers=12)
    own = config.num_hidden_layers - config.num_kv_shared_layers
    assert config.num_hidden_layers <= 6
    assert set(config.layer_types[:own]) == set(config.layer_types[own:]) == {"sliding_attention", "full_attention"}
    widths = {(kind, layer.head_dim) for kind, layer in zip(config.layer_types, config.per_layer_config, strict=True)}
    assert widths == {("sliding_attention", 32), ("full_attention", 64)}


def test_fields_that_count_or_list_layers_are_renumbered():
    config = narrowed("deepseek_v3")
    assert 0 < config.first_k_dense_replace < config.num_hidden_layers == 4
    assert narrowed("bamba", attn_layer_indices=[9, 18, 27]).layers_block_type.count("full_attention") == 1


def test_a_config_whose_class_rejects_fewer_layers_keeps_its_depth():
    needs_type("dory")
    config = narrowed("dory", num_hidden_layers=20)
    assert (config.num_hidden_layers, config.n_recurrent_layers, config.hidden_size) == (20, 4, 64)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_ranks_divide_heads_experts_and_widths(ranks):
    config = narrow(tf.Qwen3MoeConfig(), ranks)
    sizes = (config.num_attention_heads, config.num_key_value_heads, config.num_experts, config.moe_intermediate_size)
    assert [size % ranks for size in sizes] == [0] * 4
    assert config.num_attention_heads > config.num_key_value_heads


def test_the_tower_and_the_sections_of_mrope_fit_the_narrow_decoder():
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    config = narrowed("qwen3_5", text_config={"rope_parameters": rope}, vision_config={"out_hidden_size": 4096})
    text, sections = config.text_config, config.text_config.rope_parameters["mrope_section"]
    assert config.vision_config.out_hidden_size == text.hidden_size == 64
    assert min(sections) > 0
    assert 2 * sum(sections) == text.head_dim * 0.25
