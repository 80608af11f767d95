"""A model with Mistral's tekken.json gets the tokens of mistral-common. That package is in the `census` extra."""

import shutil

import pytest
import torch
import transformers

from megamm.data.encoding.encoder import Encoder
from megamm.data.encoding.whole_sample import Calling, WholeSampleEncoder
from megamm.data.sample import Media, Sample, Turn
from megamm.errors import UserError
from megamm.hf.model_files import read_model_files
from megamm.hf.processor import load_processor
from megamm.hf.processor_files import with_settings_of
from megamm.hf.source import open_source

pytest.importorskip("mistral_common")


def by_mistral_common(folder):
    return transformers.MistralCommonBackend.from_pretrained(folder, mode="finetuning")


def test_sounds_and_replies_are_those_of_mistral_commons_fine_tuning_mode(any_type):
    source = open_source(str(folder := any_type("voxtral")))
    processor, sounds = load_processor(source), [folder / f"data/audio{number}.wav" for number in range(2)]
    encoder = WholeSampleEncoder((processor, source.family, source.skeleton), {"audio": Calling()}, logits=320)
    turns = [
        Turn("user", (Media("audio", sounds[0]), "what?")),
        Turn("assistant", ("a café",)),
        Turn("user", ("and", Media("audio", sounds[1]))),
        Turn("assistant", ("a dog",)),
    ]
    sample, inputs = encoder.process(Sample(tuple(turns)))

    stock = transformers.AutoProcessor.from_pretrained(folder)
    stock.tokenizer = by_mistral_common(folder)
    first, second = ({"type": "audio", "path": str(path)} for path in sounds)
    wanted = stock.apply_chat_template(
        [
            {"role": "user", "content": [first, {"type": "text", "text": "what?"}]},
            {"role": "assistant", "content": "a café"},
            {"role": "user", "content": [{"type": "text", "text": "and"}, second]},
            {"role": "assistant", "content": "a dog"},
        ]
    )
    assert torch.equal(inputs["input_ids"], wanted["input_ids"])
    torch.testing.assert_close(inputs["input_features"], wanted["input_features"])
    assert stock.tokenizer.decode(sample.input_ids[sample.supervised]) == "a café</s>a dog</s>"
    files = read_model_files(folder)
    assert with_settings_of(processor, files) == files


def test_a_language_model_gets_them_too(tmp_path, any_type):
    shutil.copy(any_type("voxtral") / "tekken.json", tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8, "num_hidden_layers": 1}
    transformers.MistralConfig(vocab_size=320, **sizes).save_pretrained(tmp_path)
    source = open_source(str(tmp_path))
    encoder = Encoder(load_processor(source), source.family, source.skeleton)
    sample = encoder.encode(Sample((Turn("user", ("what?",)), Turn("assistant", ("a dog",)))))
    messages = [{"role": "user", "content": "what?"}, {"role": "assistant", "content": "a dog"}]
    assert sample.input_ids.tolist() == by_mistral_common(tmp_path).apply_chat_template(messages)["input_ids"]


def test_a_model_that_writes_a_token_for_each_frame_is_refused(any_type):
    with pytest.raises(UserError, match="takes a sound and no text"):
        load_processor(open_source(str(any_type("voxtral_realtime"))))
