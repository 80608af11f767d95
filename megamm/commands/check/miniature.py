"""Writes small random models with the structure of the user's, and conversations that exercise them."""

import copy
import json
import random
import re
import tempfile
import wave
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import PreTrainedConfig

from megamm.config import Config
from megamm.config.model import ProcessorFlags
from megamm.data.encoding.encoder import Encoder
from megamm.data.encoding.whole_sample import TEXT, Calling
from megamm.families.mixtures import BIAS
from megamm.families.shrink import shrink_decoder
from megamm.families.skeleton import build_random
from megamm.hf.hub import VOICES
from megamm.hf.processor import load_processor
from megamm.hf.proven_source import proven_source
from megamm.hf.source import HFSource, open_source, with_own_forward
from megamm.hf.verify_decoder import trial_conditions
from megamm.models.architecture import Architecture
from megamm.models.own_forward.architecture import OwnForwardArchitecture
from megamm.models.own_forward.trial.narrow_copy import narrow_config, random_copy
from megamm.models.own_forward.trial.proof import prove_rung
from megamm.objectives.objective import Objective, Reference
from megamm.objectives.plain.model import Messages, PlainModel
from megamm.objectives.plain.own_forward import PlainOwnForward

_WORDS = ["a", "red", "bird", "sits", "on", "the", "old", "wall", "near", "two", "green", "doors"]
_IMAGES_PER_ROW = (1, 0, 0, 2, 0, 1, 0)  # an odd count, so that ranks and steps get different mixes
_SOUND_SAMPLES = {1: 9000, 3: 37_000, 6: 21_000}  # by row
_RANDOM = re.compile("dropout|pdrop|drop_path|jitter|layerdrop|mask_(time|feature)_prob|vae_std")
# For a base language model, which has none.
TEMPLATE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"


class Miniatures:
    """That of the model that trains, and those of frozen ones."""

    def __init__(self, folder: Path, config: Config, objective: Objective, layers: int, seed: int) -> None:
        self._folder, self._config, self._layers = folder, config, layers
        self._split = config.parallel.tp, config.parallel.ep
        self._real_layers, encoder = objective.architecture.sizes.layers, objective.encoder()
        encoder.seq_length = None  # The generated rows decide it.
        torch.manual_seed(seed)
        if isinstance(real := objective.architecture, OwnForwardArchitecture):
            self.own: PlainModel = self._narrow_copy(real, encoder)
            return
        self.own = self._save(shrunk(objective.architecture, layers, *self._split), encoder)
        for name, parameter in self.own.hf.named_parameters():
            is_frozen = encoder.family.component_of(name) in config.optimizer.freeze
            parameter.requires_grad_(not is_frozen and name not in encoder.family.fixed)

    def other(self, reference: Reference) -> PlainModel:
        """It keeps a depth that differs, since that decides how the pipeline's stages share its layers."""
        real, own = reference.architecture, self.own.encoder
        model = shrunk(real, self._layers + (real.sizes.layers != self._real_layers), *self._split)
        head = model.get_submodule(real.family.head).weight
        head.data.normal_(std=3 / head.shape[1] ** 0.5)  # Even distributions would hardly diverge.
        processor = reference.encoder(own).processor if reference.encoder else own.processor
        processor.chat_template = processor.chat_template or TEMPLATE
        return self._save(model, Encoder(processor, real.family, real.skeleton, train_on_prompt=own.train_on_prompt))

    def try_for_all_ranks(self) -> None:
        """Runs the trials of the miniature's start before the ranks are forked, so that they remember them."""
        source, trusts = self.own.source, self._config.processor.trust_remote_code
        if source.family.own_forward:
            with trial_conditions():
                prove_rung(source.architecture, load_processor(source, trust_remote_code=trusts))
        elif source.family.inferred:
            proven_source(source, ProcessorFlags(trust_remote_code=trusts))

    def _narrow_copy(self, real: OwnForwardArchitecture, encoder: Encoder) -> PlainOwnForward:
        """It keeps a layer of each kind, whatever the layout."""
        parallel = self._config.parallel
        config = narrow_config(
            real.config, real.skeleton.num_parameters(), max(2, parallel.tp * parallel.cp, parallel.ep)
        )
        _remove_dropout(config)
        _remove_kinks(config)
        source = with_own_forward(self._write(random_copy(config), encoder))
        plain = PlainOwnForward(source, encoder)
        plain.freeze(real.proven.changing, source.architecture.trained(self._config.optimizer.freeze))
        return plain

    def _save(self, model: Any, encoder: Encoder) -> PlainModel:
        return PlainModel(self._write(model, encoder), encoder)

    def _write(self, model: Any, encoder: Encoder) -> HFSource:
        folder = Path(tempfile.mkdtemp(prefix="model-", dir=self._folder))
        model.save_pretrained(folder)
        encoder.processor.save_pretrained(folder)
        if hasattr(model, "speaker_map"):  # It does not load without a file of voices, even with its talker off.
            torch.save({}, folder / VOICES)
        return open_source(str(folder), self._config.processor.trust_remote_code)


def shrunk(real: Architecture, layers: int, tensor_parallel: int = 1, expert_parallel: int = 1) -> Any:
    config = copy.deepcopy(real.config)
    config.problem_type = None  # or it would bring a classifier's labels
    shrink_decoder(config, layers, tensor_parallel, expert_parallel)
    real.family.shrink(config)
    _remove_dropout(config)
    model = build_random(config)
    biases = [buffer for name, buffer in model.named_buffers() if BIAS.search(name)]
    for parameter in (*model.parameters(), *biases):
        # Zero biases and unit norms would hide a bias added twice or a swapped norm, and a zero matrix its input.
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def _remove_dropout(config: Any) -> None:
    rates = [name for name, value in vars(config).items() if isinstance(value, float) and _RANDOM.search(name)]
    vars(config).update(dict.fromkeys(rates, 0.0))
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _remove_dropout(part)


def _remove_kinks(config: Any) -> None:
    """Rounding would now and then put an input on the other side of a ReLU's kink, and so change a gradient."""
    vars(config).update({name: "gelu" for name, value in vars(config).items() if "act" in name and value == "relu"})
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _remove_kinks(part)


def write_conversations(path: Path, model: Architecture) -> list[Messages]:
    chance = random.Random(0)
    shown_in = _media_of_rows(model)

    def text(most_words: int) -> dict[str, str]:
        return {"type": "text", "text": " ".join(chance.choices(_WORDS, k=chance.randint(1, most_words)))}

    def image(name: str, size: tuple[int, int] | None = None) -> dict[str, str]:
        size = size or (chance.randint(56, 140), chance.randint(56, 140))
        Image.frombytes("RGB", size, chance.randbytes(3 * size[0] * size[1])).save(path.with_name(name))
        return {"type": "image", "image": name}

    def sound(name: str, samples: int) -> dict[str, str]:
        with wave.open(str(path.with_name(name)), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(chance.randbytes(2 * samples))
        return {"type": "audio", "audio": name}

    def item(kind: str, row: int, index: int) -> dict[str, Any]:
        if kind == "video":
            frames = [image(f"{row}-frame{number}.png", size=(64, 64))["image"] for number in range(4)]
            return {"type": "video", "video": frames}
        return image(f"{row}-{index}.png") if kind == "image" else sound(f"{row}.wav", _SOUND_SAMPLES.get(row, 13_000))

    conversations = []
    for row, kinds in enumerate(shown_in):
        messages: Messages = []
        for turn in range(1 + row % 2):
            shown = [item(kind, row, index) for index, kind in enumerate(() if turn else kinds)]
            messages.append({"role": "user", "content": [*shown, text(12)]})
            messages.append({"role": "assistant", "content": [text(24)]})
        conversations.append(messages)
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return conversations


def _media_of_rows(model: Architecture) -> list[list[str]]:
    """Returns the kinds of each conversation's items."""
    rows = [["image"] * images + ["audio"] * (row in _SOUND_SAMPLES) for row, images in enumerate(_IMAGES_PER_ROW)]
    if not isinstance(model, OwnForwardArchitecture):
        return [[kind for kind in kinds if kind in model.family.modalities] for kinds in rows]
    taken = {kind: calling for kind, calling in model.proven.callings.items() if isinstance(calling, Calling)}
    rows[2].append("video")
    # Few processors take two kinds in one sample, and the trial has not tried that.
    rows = [[kind for kind in kinds if kind in taken] for kinds in rows]
    rows = [[kinds[0]] * (kinds.count(kinds[0]) if taken[kinds[0]].several else 1) if kinds else [] for kinds in rows]
    return rows if TEXT in taken else [kinds or [next(iter(taken))] for kinds in rows]
