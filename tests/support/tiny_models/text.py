"""Models with no tower. A tokenizer stands where the others have a processor."""

import transformers as tf

from tests.support.labels import trl_template
from tests.support.tiny_models.parts import EXPERTS, decoder_config, tokenizer


def _chat_tokenizer(chat):
    tokens = tokenizer(["<|im_end|>", "<|im_start|>"])
    tokens.add_tokens(["<think>", "</think>"])
    tokens.chat_template = trl_template(chat)
    return tokens


def llama(**decoder):
    tokens = _chat_tokenizer("smollm2")
    return tf.LlamaConfig(**decoder_config(tokens, 4, 2, **{"tie_word_embeddings": True, **decoder})), tokens


def qwen3_moe(**decoder):
    tokens = _chat_tokenizer("qwen3")
    settings = {"head_dim": 8, "norm_topk_prob": True, **EXPERTS, **decoder}
    return tf.Qwen3MoeConfig(**decoder_config(tokens, 4, 2, **settings)), tokens
