"""What the tiny models share: a tokenizer, a form of chat template, and sizes."""

import tokenizers
import transformers as tf

WORDS = [
    "the",
    "cat",
    "dog",
    "sits",
    "runs",
    "red",
    "blue",
    "near",
    "a",
    "small",
    "house",
    "tree",
    "what",
    "is",
]


def _parts(image, video):
    return (
        "{% for part in message.content %}{% if part.type == 'image' %}" + image
        + "{% elif part.type == 'video' %}" + (video or image.replace("image", "video"))
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}"
    )  # fmt: skip


def template(start, header, image, end, prompt, video=None, parts_from=None):
    """With `parts_from`, the content of every other role is written as it is, and so must be a string."""
    content = _parts(image, video)
    if parts_from:
        content = f"{{% if message.role == '{parts_from}' %}}" + content + "{% else %}{{ message.content }}{% endif %}"
    turns = "{% for message in messages %}" + header + content + end + "{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def token_ids(tokens, **names):
    return {name: tokens.convert_tokens_to_ids(token) for name, token in names.items()}


def tokenizer(special_tokens, add_bos=False, **named):
    """Byte-level, with a few merges. Like the real ones, it merges runs of newlines."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n+| ?\w+| ?[^\w\s]+|\s+"), "isolated"),
            byte_level(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=360,
        initial_alphabet=byte_level.alphabet(),
        special_tokens=["<pad>", "<s>"],
        show_progress=False,
    )
    core.train_from_iterator([" ".join([*WORDS, *WORDS]) + "\n\nuser\n\nassistant\n"], trainer)
    if add_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(special_tokens)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token=special_tokens[0],
        extra_special_tokens=named,
    )


def decoder_config(tokens, heads, kv_heads, **settings):
    return {
        "vocab_size": len(tokens) + (1 - len(tokens)) % 6,  # neither 2 nor 3 divides it
        "hidden_size": 8 * heads,
        "intermediate_size": 61,
        "num_hidden_layers": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": tokens.eos_token_id,
        **settings,
    }


VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 13, "router_aux_loss_coef": 0.0}
