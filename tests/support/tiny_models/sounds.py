"""Models that hear and do not see."""

import transformers as tf

from tests.support.oldest import needs_type
from tests.support.tiny_models.parts import VIT, decoder_config, tokenizer

_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<|audio_start|><|audio_pad|><|audio_end|>' if part.type == 'audio' else part.text }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def moss_transcribe_diarize(**decoder):
    """Windows of one second, five tokens for each, and the time as text after every second."""
    needs_type("moss_transcribe_diarize")
    tokens = tokenizer(["<|im_end|>", "<|im_start|>", "<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"])
    config = tf.MossTranscribeDiarizeConfig(
        text_config={"model_type": "qwen3", **decoder_config(tokens, 4, 2, head_dim=8, **decoder)},
        audio_config={**VIT, "num_mel_bins": 8, "max_source_positions": 50},
        audio_token_id=tokens.convert_tokens_to_ids("<|audio_pad|>"),
        audio_merge_size=10,
    )
    mel = tf.MossTranscribeDiarizeFeatureExtractor(feature_size=8, chunk_length=1)
    rates = {"audio_merge_size": 10, "audio_tokens_per_second": 5, "time_marker_every_seconds": 1}
    return config, tf.MossTranscribeDiarizeProcessor(mel, tokens, chat_template=_CHAT, **rates)
