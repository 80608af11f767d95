"""Whisper's encoder, in MOSS-Transcribe's class: it takes any decoder, any merge factor and sound of any length."""

import transformers as tf

from megamm.errors import UserError
from megamm.families.assembly.design import Design, Parts
from megamm.families.assembly.text import add_media_tokens, chat_template

TOWERS = ("whisper",)
_SIZES = {
    "hidden_size": "d_model",
    "num_hidden_layers": "encoder_layers",
    "num_attention_heads": "encoder_attention_heads",
    "intermediate_size": "encoder_ffn_dim",
}
_KEPT = ("num_mel_bins", "activation_function", "dropout", "attention_dropout", "activation_dropout")
_SPECTROGRAM = ("feature_size", "sampling_rate", "hop_length", "n_fft", "padding_value")


def design(parts: Parts) -> Design:
    if "moss_transcribe_diarize" not in tf.CONFIG_MAPPING:
        raise UserError(f"transformers {tf.__version__} has no class that can hold the result. Install 5.27.")
    stored = tf.WhisperFeatureExtractor.from_pretrained(parts.tower_folder)
    merge, seconds = parts.merge or 4, parts.window_seconds or stored.chunk_length
    if seconds > stored.chunk_length:
        raise UserError(f"--audio-window {seconds} is longer than the encoder's {stored.chunk_length} s. Lower it.")
    rows = parts.tower.max_source_positions * seconds // stored.chunk_length
    if rows % merge:
        factors = ", ".join(str(factor) for factor in range(1, 17) if rows % factor == 0)
        raise UserError(f"--merge {merge} does not divide the {rows} frames of {seconds} s. Give one of: {factors}.")

    mel = tf.MossTranscribeDiarizeFeatureExtractor(
        **{name: getattr(stored, name) for name in _SPECTROGRAM}, chunk_length=seconds
    )
    rate = {"audio_merge_size": merge, "audio_tokens_per_second": rows / merge / seconds}
    processor = tf.MossTranscribeDiarizeProcessor(mel, parts.tokenizer, **rate, time_marker_every_seconds=0)
    tokens = processor.audio_bos_token, processor.audio_token, processor.audio_eos_token
    _, audio_token, _ = add_media_tokens(parts.tokenizer, *tokens)
    processor.chat_template = chat_template(parts.tokenizer, {"audio": "".join(tokens)})

    audio = {name: getattr(parts.tower, _SIZES.get(name, name)) for name in (*_SIZES, *_KEPT)}
    if not hasattr(parts.text, "rms_norm_eps"):  # The projector's norm reads it there.
        parts.text.rms_norm_eps = 1e-6
    config = tf.MossTranscribeDiarizeConfig(
        audio_config={**audio, "max_source_positions": rows},
        text_config=parts.text,
        audio_token_id=audio_token,
        audio_merge_size=merge,
        audio_chunk_size=mel.n_samples,
        tie_word_embeddings=parts.is_tied,
    )
    return Design(
        config, processor, "conv1.weight", lambda name, x: x[:rows] if name == "embed_positions.weight" else x
    )
