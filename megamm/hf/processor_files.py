"""Edits a source's processor and tokenizer files until they load as the run's processor.

`save_pretrained` would write them anew in this release's layout, without the files and keys that other readers need.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from megamm.errors import UserError
from megamm.hf.model_files import NAMED_TEMPLATES, Files, editing, write_files
from megamm.hf.tekken import with_converted_tokenizer

PROCESSOR_CONFIG, TOKENIZER_CONFIG = "processor_config.json", "tokenizer_config.json"
# Each part's own file. A section of the same name in the processor's config wins over it.
PART_FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # older names, which win over `size`
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def with_settings_of(processor: Any, files: Files, trust_remote_code: bool = False) -> Files:
    """Returns `files` with the settings, the chat template and the added tokens of `processor`."""
    files, wanted = dict(files), _settings(processor)

    def load() -> Any:
        auto = AutoProcessor if hasattr(processor, "image_processor") else AutoTokenizer
        with tempfile.TemporaryDirectory(prefix="megamm-processor-") as folder:
            write_files(files, Path(folder))
            loaded = auto.from_pretrained(folder, trust_remote_code=trust_remote_code)
            return with_converted_tokenizer(loaded, Path(folder))

    stock, original = load(), dict(files)
    if processor.chat_template and processor.chat_template != stock.chat_template:
        _set_template(files, processor.chat_template)
    if not _has_tokens_of(processor, stock):
        _add_tokens(files, _tokenizer_of(processor).added_tokens_decoder)
    _set_changed(files, _settings(stock), wanted)
    if files == original:
        return files

    edited = load()
    # A part may borrow another's file, or have a key in its own that overrides the ones that were set.
    for part in PART_FILES.keys() & wanted.keys():
        if _settings(edited)[part] != wanted[part]:
            _set_part(files, part, wanted[part], replace=True)
    if not _has_tokens_of(processor, edited):
        raise UserError(
            "the tokenizer's files cannot be made to give the run's token ids. Save the tokenizer again with "
            "save_pretrained, and give that folder as --hf-model."
        )
    return files


def _tokenizer_of(processor: Any) -> Any:
    return processor.tokenizer if hasattr(processor, "tokenizer") else processor


def _has_tokens_of(processor: Any, loaded: Any) -> bool:
    """Compares both the ids and the added tokens. Adding a known token changes no id, but changes where text splits."""
    wanted, found = _tokenizer_of(processor), _tokenizer_of(loaded)
    has_added = wanted.get_added_vocab().keys() <= found.get_added_vocab().keys()
    return has_added and wanted.get_vocab() == found.get_vocab()


def _settings(processor: Any) -> dict[str, Any]:
    if not hasattr(processor, "image_processor"):
        return {}
    settings = json.loads(processor.to_json_string())
    for part in PART_FILES.keys() & settings.keys():
        if settings[part] is None:
            del settings[part]
        else:  # `size` has absorbed these.
            settings[part] = {name: value for name, value in settings[part].items() if name not in _EDGES}
    return settings


def _set_changed(files: Files, stock: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name, value in wanted.items():
        if value == stock.get(name):
            continue
        if name not in PART_FILES:
            with editing(files, PROCESSOR_CONFIG) as config:
                config[name] = value
                config.setdefault("processor_class", wanted["processor_class"])
        elif PART_FILES[name] in files or name in json.loads(files.get(PROCESSOR_CONFIG, b"{}")):
            _set_part(files, name, {key: new for key, new in value.items() if stock[name].get(key) != new})
        else:
            _set_part(files, name, value)


def _set_part(files: Files, part: str, settings: dict[str, Any], replace: bool = False) -> None:
    """Sets the part in every place that holds it, since readers differ in which they prefer."""

    def update(stored: dict[str, Any]) -> None:
        size = settings.get("size") or {}
        older = {name: size[edge] for name, edge in _EDGES.items() if name in stored and edge in size}
        if replace:
            for name in stored.keys() - {"processor_class"}:
                del stored[name]
        stored.update(settings | older)

    with editing(files, PROCESSOR_CONFIG) as config:
        if is_section := part in config:
            update(config[part])
    if PART_FILES[part] in files or not is_section:
        with editing(files, PART_FILES[part]) as own:
            update(own)


def _set_template(files: Files, template: str | dict[str, str]) -> None:
    """Sets the template everywhere, so that no reader finds the source's, wherever it looks first."""
    named = dict(template) if isinstance(template, dict) else {"default": template}
    default = named.pop("default", None)
    for name in [name for name in files if name.startswith(f"{NAMED_TEMPLATES}/")]:
        del files[name]
    files |= {f"{NAMED_TEMPLATES}/{name}.jinja": text.encode() for name, text in named.items()}
    if default is None:
        return
    files["chat_template.jinja"] = default.encode()
    for name in ("chat_template.json", PROCESSOR_CONFIG, TOKENIZER_CONFIG):
        with editing(files, name) as config:
            if config.get("chat_template") and not named:
                config["chat_template"] = default


def _add_tokens(files: Files, added: dict[int, Any]) -> None:
    """Adds to each list all the tokens that it lacks: ids are given out in order, so a gap would shift later ones."""
    tokens = {index: {field: getattr(added[index], field) for field in _TOKEN_FIELDS} for index in sorted(added)}
    if "tokenizer.json" in files:
        with editing(files, "tokenizer.json") as tokenizer:
            listed = {token["id"]: token for token in tokenizer["added_tokens"]}
            tokenizer["added_tokens"] = [
                listed.get(index) or {"id": index, **tokens[index]} for index in sorted(listed.keys() | tokens.keys())
            ]
    if "added_tokens.json" in files or "tokenizer.json" not in files:
        with editing(files, "added_tokens.json") as ids:
            ids.update({token["content"]: index for index, token in tokens.items()})
    with editing(files, TOKENIZER_CONFIG) as config:
        if "added_tokens_decoder" in config:
            for index, token in tokens.items():
                config["added_tokens_decoder"].setdefault(str(index), token)
