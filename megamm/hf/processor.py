"""Loads the model's processor with the user's settings built in, so that its `to_dict` tells them."""

import contextlib
import difflib
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer
from transformers.video_utils import VideoMetadata

from megamm.data.encoding.tokenizing import has_vocabulary
from megamm.data.encoding.whole_sample import media_readers
from megamm.errors import UserError
from megamm.hf.added_tokens import add_to_tokenizer
from megamm.hf.source import HFSource
from megamm.hf.tekken import with_converted_tokenizer
from megamm.hf.text_processor import TextProcessor
from megamm.hf.verify_family import verify_family

_NOT_VIDEO_SETTINGS = {"return_tensors", "device", "do_sample_frames", "video_metadata", "return_metadata"}


def load_processor(
    source: HFSource,
    settings: Mapping[str, Any] | None = None,
    max_pixels: int | None = None,
    chat_template: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    if source.family.takes_media:
        processor = _load_multimodal(source, settings, max_pixels, trust_remote_code)
    elif settings or max_pixels is not None:
        flag = "--processor-kwargs" if settings else "--max-pixels"
        raise UserError(f"{flag} is for media, and {source.name} takes only text. Leave it out.")
    else:
        processor = _load_text(source, trust_remote_code)

    if not hasattr(processor.tokenizer, "backend_tokenizer"):
        raise UserError(
            f"{source.name}: its tokenizer, {type(processor.tokenizer).__name__}, does not say which characters a "
            "token stands for, so megamm cannot find the replies. Use a model with a tokenizer.json."
        )
    add_to_tokenizer(processor.tokenizer, list(source.added_tokens))
    if chat_template is not None:
        processor.chat_template = _read_template(chat_template)
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    if not processor.chat_template and source.family.takes_media:  # A base language model still trains on documents.
        raise UserError(f"{source.name} has no chat template. Pass one with --chat-template.")
    if source.family.inferred and source.needs_trial:
        verify_family(source, processor)
    return processor


def load_tokenizer(source: HFSource, trust_remote_code: bool) -> Any:
    """Loads the tokenizer through the processor, which may add tokens of its own."""
    if source.family.takes_media:
        return _load_multimodal(source, None, None, trust_remote_code).tokenizer
    return _load_text(source, trust_remote_code).tokenizer


def _load_text(source: HFSource, trust_remote_code: bool) -> TextProcessor:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
        tokenizer = with_converted_tokenizer(tokenizer, source.folder)
        if not has_vocabulary(tokenizer):
            raise ValueError("it has no vocabulary")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{source.name}: its tokenizer cannot be loaded ({error}). Save it beside the model.") from None
    return TextProcessor(tokenizer)


def _load_multimodal(
    source: HFSource, settings: Mapping[str, Any] | None, max_pixels: int | None, trust_remote_code: bool
) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
        processor = with_converted_tokenizer(processor, source.folder)
        if source.family.only_hears or (source.family.own_forward and media_readers(processor)):
            images = getattr(processor, "image_processor", None)
        else:
            images = processor.image_processor
    except UserError as error:
        raise UserError(f"{source.name}: {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        raise UserError(
            f"{source.name}: its processor cannot be loaded ({error}). Save the processor beside the model."
        ) from None
    settings = source.family.set_up_processor(processor, dict(settings or {}))
    if "video" in source.family.modalities or (source.family.own_forward and "video" in media_readers(processor)):
        _set_up_video(processor, source, settings.pop("videos_kwargs", {}), max_pixels)
    if settings and images is None:
        raise UserError(f"--processor-kwargs is for images and videos, and {source.name} takes none. Leave it out.")
    if settings:
        images = _apply_settings(processor, settings)
    if max_pixels is not None:
        if images is None:
            raise UserError(f"--max-pixels is for images and videos, and {source.name} takes none. Leave it out.")
        if source.family.limit_pixels is None:
            raise UserError("--max-pixels does not apply to this model. Set its sizes with --processor-kwargs.")
        try:
            images = _rebuilt(images, source.family.limit_pixels(images, max_pixels))
        except UserError as error:
            raise UserError(f"--max-pixels {max_pixels} is too low: {error} Raise it.") from None
    if images is not None:
        processor.image_processor = images
    return processor


def _apply_settings(processor: Any, settings: dict[str, Any]) -> Any:
    """Sets those of the processor itself, and returns an image processor with the rest."""
    images = processor.image_processor
    own = {
        name
        for name in inspect.signature(type(processor).__init__).parameters
        if isinstance(getattr(processor, name, None), int | str) and name != "chat_template"
    }
    known = (own | set(images.valid_kwargs.__annotations__)) - {"return_tensors", "device"}
    settings |= settings.pop("images_kwargs", {})
    if unknown := settings.keys() - known:
        name = min(unknown)
        close = difflib.get_close_matches(name, known, 1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(sorted(known))}."
        raise UserError(f"--processor-kwargs: {type(processor).__name__} has no setting {name!r}. {remedy}")
    for name, value in _overrides(processor).items():
        if settings.get(name, value) != value:
            raise UserError(
                f"--processor-kwargs: {type(processor).__name__} sets {name}={value} on every call, so neither "
                "training nor the export would follow your setting. Leave it out."
            )
    for name in settings.keys() & own:
        setattr(processor, name, settings.pop(name))
    try:
        images = _rebuilt(images, settings)
        images(Image.new("RGB", (56, 56)), **{name: settings[name] for name in settings if "_pixels" not in name})
    except Exception as error:  # Which one depends on the setting, and the setting is the user's.
        raise UserError(f"--processor-kwargs: the processor rejects {settings} ({error}). Fix it.") from None
    return images


def _overrides(processor: Any) -> dict[str, Any]:
    """Returns what the processor passes to its image processor, over that one's own settings."""
    older = getattr(processor.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
    return {**getattr(processor, "images_kwargs", {}), **older}


def _set_up_video(processor: Any, source: HFSource, settings: Any, max_pixels: int | None) -> None:
    videos = processor.video_processor
    known = set(videos.valid_kwargs.__annotations__) - _NOT_VIDEO_SETTINGS
    if not isinstance(settings, dict) or settings.keys() - known:
        raise UserError(f"--processor-kwargs: videos_kwargs is {settings}. It takes: {', '.join(sorted(known))}.")
    if settings:
        sampling = {"do_sample_frames": True} if settings.keys() & {"fps", "num_frames"} else {}
        try:
            videos = _rebuilt(videos, {**settings, **sampling})
            minute = {"total_num_frames": 1800, "fps": 30.0, "duration": 60.0}
            if sampling and not len(videos.sample_frames(VideoMetadata(**minute))):
                raise ValueError("no frame is taken")
            videos(torch.zeros(2, 3, 56, 56, dtype=torch.uint8), do_sample_frames=False)
        except Exception as error:  # Which one depends on the setting, and the setting is the user's.
            raise UserError(f"--processor-kwargs: the processor rejects {settings} ({error}). Fix it.") from None
    if max_pixels is not None and source.family.limit_pixels:
        with contextlib.suppress(UserError):  # Images meet the same floor, and report it.
            videos = _rebuilt(videos, source.family.limit_pixels(videos, max_pixels))
    processor.video_processor = videos


def _rebuilt(images: Any, settings: Mapping[str, Any]) -> Any:
    """Returns a copy with these settings, made by the constructor, which alone understands every spelling of a size."""
    current = {name: value for name, value in images.to_dict().items() if not name.endswith("_pixels")}
    current.pop("video_sampling", None)  # an older spelling, which would override the rate and the size
    return type(images)(**{**current, **settings})


def _read_template(value: str) -> str:
    if os.path.isfile(value):  # noqa: PTH113 (pathlib raises on text that is too long for a path)
        return Path(value).read_text(encoding="utf-8-sig")
    if "{{" not in value and "{%" not in value:
        raise UserError(f"--chat-template: {value} is neither a file nor a Jinja template. Check the path.")
    return value
