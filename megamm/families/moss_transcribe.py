"""MOSS-Transcribe's class: Whisper's encoder on windows of sound, each of which is padded to the whole length."""

from typing import Any

from megamm.families.family import Family, MediaPlan, Modality
from megamm.families.shrink import HEAD_DIM


def plan_audio(processor: Any, config: Any, header: Any) -> MediaPlan:
    mel, audio = processor.feature_extractor, config.audio_config
    if header.samples < 2:
        raise ValueError("it is a single sample long")
    lengths = [min(mel.n_samples, header.samples - start) for start in range(0, header.samples, mel.n_samples)]
    per_token = 2 * mel.hop_length * processor.audio_merge_size  # The second convolution halves the frames.
    text = processor.replace_audio_token({"num_audio_tokens": [sum(-(-length // per_token) for length in lengths)]}, 0)
    rows = len(lengths) * audio.max_source_positions
    stem = 3 * audio.d_model * rows * (2 * audio.num_mel_bins + audio.d_model)
    return MediaPlan(text, rows, rows * audio.max_source_positions, stem=stem)


def audio_features(backbone: Any, return_dict: bool, **inputs: Any) -> Any:
    """The stock method demands a mask of every sample of the sound, and does not read it."""
    return backbone.get_audio_features(**inputs, padding_mask=None)


def shrink(config: Any) -> None:
    audio = config.audio_config
    audio.hidden_size, audio.intermediate_size = 2 * HEAD_DIM, 4 * HEAD_DIM
    audio.num_hidden_layers = audio.num_attention_heads = 2


_INPUTS = ("input_features", "input_features_mask")
FAMILY = Family(
    model_types=("moss_transcribe_diarize",),
    decoder="model.language_model",
    components={"audio": ("model.audio_tower",), "projector": ("model.multi_modal_projector",)},
    modalities={"audio": Modality(plan_audio, _INPUTS, token="audio_token", features=audio_features)},
    shrink=shrink,
    fixed=("model.audio_tower.embed_positions.weight",),
)
