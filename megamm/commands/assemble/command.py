"""Joins a pretrained tower and a pretrained language model, with a fresh projector, into a stock model."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from megamm.checkpoint.export.description import GENERATION_CONFIG, stop_at
from megamm.checkpoint.export.folder import check_destination, export_folder
from megamm.commands.assemble.flags import AssembleFlags, parse_flags
from megamm.commands.assemble.tensors import Tensors
from megamm.data.encoding.chat import ChatTemplate
from megamm.errors import UserError
from megamm.families import assembly, plan_for
from megamm.families.assembly import llava
from megamm.families.assembly.design import Design, Parts
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.skeleton import auto_class
from megamm.hf.added_tokens import with_vocabulary
from megamm.hf.hub import fetch_description, fetch_model, fetch_weights
from megamm.hf.model_files import read_model_files, write_files
from megamm.hf.processor import load_tokenizer
from megamm.hf.quantized.folder import open_folder
from megamm.hf.source import HFSource, open_source

_PROBE = "It's 12345 o'clock,  naïve\tCafé 你好!\n\n"  # which tokenizers split in many ways


def run(argv: Sequence[str]) -> None:
    flags = parse_flags(argv)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()

    tower_folder, language_folder = fetch_description(flags.tower), fetch_description(flags.language_model)
    check_destination("--output", flags.output, [tower_folder, language_folder])
    with _naming(flags, flags.tower_flag):
        tower = assembly.tower_config(_config_in(tower_folder), flags.tower_flag)
        is_llava = _is_llava(flags, tower.model_type)
    with _naming(flags, "--language-model"):
        plan = plan_for(_config_in(language_folder))
        if not is_llava and (change := _change_of_logits(plan)):
            raise UserError(f"it {change}, which the head of no stock class for this tower does. Use another model.")

    if is_llava:
        _write_llava(flags, tower, plan)
    else:
        _write_design(flags, tower, tower_folder)
    frozen = "audio" if flags.audio_model else "vision"
    print(f"assembled {flags.output}. Its projector is untrained: start with --freeze {frozen} language.")


def _is_llava(flags: AssembleFlags, tower: str) -> bool:
    if tower not in llava.CLASS_TOKENS or (flags.native_resolution and tower in assembly.DESIGNS):
        return False
    if flags.native_resolution or flags.merge not in (None, 1):
        remedy = "Add --native-resolution." if tower in assembly.DESIGNS else "Use SigLIP 2's or Qwen3-VL's tower."
        raise UserError(f"it would become a LLaVA, which takes images of one size and merges no tokens. {remedy}")
    return True


def _change_of_logits(plan: DecoderPlan) -> str | None:
    if plan.logit_cap:
        return "caps its logits"
    return "scales its logits" if plan.logit_scale != 1 else None


def _write_design(flags: AssembleFlags, tower: Any, tower_folder: Path) -> None:
    language = open_source(flags.language_model)
    with _naming(flags, "--language-model"):
        if type(language.config) not in tf.MODEL_FOR_CAUSAL_LM_MAPPING or language.family.own_forward:
            raise UserError("it is no causal language model whose decoder megamm restates. See docs/models.md.")
    tokenizer = load_tokenizer(language, trust_remote_code=False)
    text, is_tied = copy.deepcopy(language.config.get_text_config()), language.architecture.is_tied
    parts = Parts(tower, tower_folder, text, is_tied, tokenizer, flags.merge, flags.audio_window)
    with _naming(flags, flags.tower_flag):
        design = assembly.DESIGNS[tower.model_type](parts)
    design = dataclasses.replace(design, config=_finished_config(design, language))

    with export_folder(flags.output) as folder:
        with _naming(flags, "--language-model"):
            _describe(folder, design, language)
        tensors = Tensors(design, flags.seed)
        with _naming(flags, flags.tower_flag):
            tensors.take_tower(open_folder(fetch_weights(flags.tower)))
        with _naming(flags, "--language-model"):
            left_out = tensors.take_language(language, open_folder(fetch_weights(language.address)))
        tensors.write(folder)
    if left_out:
        print(
            f"left out {len(left_out)} tensor(s) that the language model's class does not read, such as {left_out[0]}."
        )


def _finished_config(design: Design, language: HFSource) -> Any:
    """Returns the config with a row for each token, the name of its class, and the language model's dtype."""
    size = max(language.architecture.sizes.vocabulary, max(design.processor.tokenizer.get_vocab().values()) + 1)
    config = with_vocabulary(design.config, size)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        part.dtype = language.config.dtype or language.config.get_text_config().dtype or torch.float32
    config.text_config._name_or_path = ""  # a folder of this machine
    config.architectures = [auto_class(config)._model_mapping[type(config)].__name__]
    return config


def _describe(folder: Path, design: Design, language: HFSource) -> None:
    """Writes all but the weights."""
    design.config.save_pretrained(folder)
    design.processor.save_pretrained(folder)
    processor = tf.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    if processor.tokenizer.encode(_PROBE) != design.processor.tokenizer.encode(_PROBE):
        raise UserError(
            f"transformers would load its tokenizer as {type(processor.tokenizer).__name__} in a model of type "
            f"{design.config.model_type!r}, and split text otherwise. Use another tower or language model."
        )
    files = {name: content for name, content in read_model_files(language.folder).items() if name == GENERATION_CONFIG}
    if end := ChatTemplate(processor).end_token:
        stop_at(files, design.config, processor.tokenizer.convert_tokens_to_ids(end), is_new_template=False)
    write_files(files, folder)


def _write_llava(flags: AssembleFlags, vision: Any, plan: DecoderPlan) -> None:
    tower_folder, language_folder = fetch_model(flags.tower), fetch_model(flags.language_model)
    with _naming(flags, "--vision-model"):
        images = tf.AutoImageProcessor.from_pretrained(tower_folder, trust_remote_code=False)
    with _naming(flags, "--language-model"):
        tokenizer = tf.AutoTokenizer.from_pretrained(language_folder, trust_remote_code=False)
        language = _load(tf.AutoModelForCausalLM, language_folder, dtype="auto")
    with _naming(flags, "--vision-model"):
        tower = _load(tf.AutoModel, tower_folder, config=vision, dtype=language.dtype)

    torch.manual_seed(flags.seed)
    processor = llava.join_processors(images, tokenizer, vision)
    model = llava.join_models(tower, language, processor)
    with export_folder(flags.output) as folder:
        model.save_pretrained(folder, max_shard_size="5GB")
        processor.save_pretrained(folder)
    if change := _change_of_logits(plan):
        print(f"the language model {change} and LLaVA's head does not, so its probabilities have changed.")
    if vision.model_type in assembly.DESIGNS:
        print("it is a LLaVA, for images of one size. --native-resolution would keep their size and merge tokens.")


def _config_in(folder: Path) -> Any:
    return tf.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _load(auto: Any, folder: Path, **options: Any) -> Any:
    model, info = auto.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
    )
    if info["missing_keys"]:
        raise UserError(f"its weights lack {min(info['missing_keys'])}. Use a complete model.")
    return model


@contextlib.contextmanager
def _naming(flags: AssembleFlags, flag: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, ValueError) as error:
        raise UserError(f"{flag} {flags.value_of(flag)}: {error}") from None
