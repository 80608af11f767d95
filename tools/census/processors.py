"""The real processor of a model type, set to make few tokens of a small image."""

import inspect
from typing import Any

import transformers
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tools.census.configs import PATCHES_PER_SIDE, first, parts, token_fields, tower_of
from tools.census.correction import Correction
from tools.census.tekken import make_tekken
from tools.census.tokenizer import chat_template, make_tokenizer, tokens_of

KINDS = {
    "image_processor": "image",
    "video_processor": "video",
    "feature_extractor": "audio",
    "audio_processor": "audio",
}
_MARKERS = {
    "image": [("vision_start", "vision_end"), ("vision_bos", "vision_eos"), ("image_start", "image_end")],
    "video": [("vision_start", "vision_end"), ("vision_bos", "vision_eos"), ("video_start", "video_end")],
    "audio": [("audio_start", "audio_end")],
}


def make_processor(config: Any, correction: Correction, multimodal: bool) -> tuple[Any, dict[str, str]]:
    """The processor, or a text model's tokenizer, and the spelling of each named token."""
    if not multimodal:
        tokenizer = make_tokenizer({}, [])
        tokenizer.chat_template = chat_template({})
        return tokenizer, {}
    classes = _classes(correction.like or config.model_type) | correction.classes
    processor_class = getattr(transformers, classes["processor"])
    parameters = inspect.signature(processor_class.__init__).parameters
    names, spelled = tokens_of(processor_class)
    in_config = {name for _, _, name in token_fields(config)} - {"pad", "bos", "eos"}
    named = correction.tokens | {name: f"<|{name}|>" for name in sorted((names | in_config) - set(correction.tokens))}
    if correction.tekken is None:
        attributes = named if correction.tokens_are_attributes else {}
        tokenizer = make_tokenizer(attributes, [*named.values(), *spelled, *correction.more_tokens], correction.words)
    else:
        tokenizer = make_tekken(**correction.tekken)
    settings = {name: value for name, value in _shared_settings(config).items() if name in parameters}
    settings |= {name: tokenizer for name in parameters if name.endswith("tokenizer")}
    kinds = {name: KINDS[name] for name in parameters if name in KINDS}
    settings |= {name: _media_processor(classes[kind], kind, config, correction) for name, kind in kinds.items()}
    processor = processor_class(**settings | correction.processor)
    if correction.tekken is not None:  # Its template is mistral-common's code.
        return processor, {"audio": "[AUDIO]"}
    for name in {*named, *kinds.values()} - set(correction.tokens):
        if token := getattr(processor, f"{name}_token", None):
            named[name] = str(token)
    placeholders = {kind: _placeholder(kind, named, in_config) for kind in kinds.values()}
    placeholders |= {kind: text.format(**named) for kind, text in correction.placeholders.items()}
    processor.chat_template = chat_template(placeholders)
    return processor, named


def _classes(model_type: str) -> dict[str, Any]:
    images = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or {}
    videos = VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type) or {}
    return {
        "processor": PROCESSOR_MAPPING_NAMES.get(model_type),
        "image": images.get("torchvision") or images.get("pil"),
        "video": videos if isinstance(videos, str) else videos.get("torchvision"),  # a name in transformers 5.17
        "audio": FEATURE_EXTRACTOR_MAPPING_NAMES.get(model_type),
    }


def _placeholder(kind: str, named: dict[str, str], in_config: set[str]) -> str:
    """A kind's token, between the markers by which the model finds it."""
    for start, end in _MARKERS[kind]:
        if start in in_config and end in named:
            return named[start] + named.get(kind, "") + named[end]
    return named.get(kind, "")


def _shared_settings(config: Any) -> dict[str, Any]:
    """What a processor must agree on with its config, under the processor's names."""
    fields: dict[str, Any] = {}
    for part in reversed(list(parts(config))):
        fields |= vars(part)
    names = ["temporal_patch_size", "spatial_merge_size", "vision_feature_select_strategy", "image_grid_pinpoints"]
    settings = {name: fields.get(name) for name in [*names, "num_query_tokens", "downsample_mode"]}
    settings["patch_size"] = first(tower_of(config).get("patch_size"))
    settings["merge_size"] = fields.get("spatial_merge_size")
    settings["feature_size"] = fields.get("num_mel_bins")
    return {name: value for name, value in settings.items() if value is not None}


def _media_processor(class_name: str, kind: str, config: Any, correction: Correction) -> Any:
    media_class = getattr(transformers, class_name)
    own = {"image": {}, "video": correction.video, "audio": correction.audio}[kind]
    defaults = media_class(**own).to_dict()
    settings = {name: value for name, value in _shared_settings(config).items() if defaults.get(name) is not None}
    if kind != "audio":
        settings |= _small_sizes(defaults | settings, config)
        settings |= {name: value for name, value in correction.image.items() if kind == "image" or name in defaults}
    return media_class(**settings | own)


def _small_sizes(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    tower = tower_of(config)
    patch = first(tower.get("patch_size") or 16)
    side = first(tower.get("image_size") or PATCHES_PER_SIDE * patch)
    small: dict[str, Any] = {}
    for name in ("size", "crop_size", "high_res_size"):
        edges = {edge for edge, value in dict(settings.get(name) or {}).items() if value}
        if edges == {"shortest_edge", "longest_edge"} and "merge_size" in settings:  # These count pixels.
            small[name] = {"shortest_edge": (2 * patch) ** 2, "longest_edge": 32 * (2 * patch) ** 2}
        elif edges and edges <= {"height", "width", "shortest_edge", "longest_edge"}:
            small[name] = dict.fromkeys(edges, side)
    return small
