"""--on-long-sample split, and documents that are token ids already."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from megamm.data.encoding import tokenizing
from megamm.data.encoding.encoder import Encoder
from megamm.data.encoding.rows import encode_groups
from megamm.data.sample import TokenIds
from megamm.data.setup import DataSetup
from megamm.data.sources.dataset import dataset_of_rows
from megamm.data.sources.formats.locate import Locator
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from tests.support.conversations import noise_image
from tests.support.labels import dialogue


@pytest.fixture(scope="module", params=["qwen2_5_vl", "gemma3", "smolvlm"])
def encoder(request, tiny):
    source = open_source(str(tiny(request.param)))
    return Encoder(load_processor(source), source.family, source.skeleton)


def encode(encoder, row, seq_length):
    rows = {"train": dataset_of_rows([row], "rows", Locator())}
    return encode_groups(DataSetup(rows, encoder, seq_length, "token", None, splits=True), "train", 0)


def targets(sample):
    """Each supervised token, with the one before it."""
    places = sample.supervised.nonzero()[:, 0]
    return list(zip(sample.input_ids[places - 1].tolist(), sample.input_ids[places].tolist(), strict=True))


def test_every_token_is_predicted_once_and_every_image_is_whole(encoder, tmp_path):
    chance, image = random.Random(0), str(noise_image(tmp_path / "a.png", (56, 56)))
    (shown,), _ = encode(encoder, {"images": [image], "texts": ["a"]}, 10**6)
    for _ in range(15):
        texts = [" ".join(chance.choices(["a", "cat", "the", "dog"], k=chance.randint(1, 70))) for _ in range(6)]
        row, most = {"texts": texts, "images": chance.choices([image, None], k=6)}, len(shown) + chance.randint(2, 30)
        ((whole,), _), (groups, findings) = encode(encoder, row, 10**6), encode(encoder, row, most)
        document, segments = whole.sequences[0], [group.sequences[0] for group in groups]
        assert not findings and len(segments) > 1 and max(map(len, segments)) <= most
        assert [pair for segment in segments for pair in targets(segment)] == targets(document)
        assert [g.first_item + n for g in groups for n in range(len(g.media))] == list(range(len(document.media)))
        for segment in segments:
            for item in segment.media:
                assert segment.input_ids[item.extent].equal(document.input_ids[document.media[0].extent])
                assert segment.input_ids[item.tokens].equal(document.input_ids[document.media[0].tokens])
            if document.input_ids[0] == encoder.processor.tokenizer.bos_token_id:
                assert segment.input_ids[0] == document.input_ids[0]


def test_what_cannot_be_kept_is_reported(encoder, tmp_path):
    image = str(noise_image(tmp_path / "a.png", (56, 56)))
    (one,), _ = encode(encoder, {"images": [image], "texts": ["a"]}, 10**6)
    gallery = {"images": [None, image, image, image], "texts": ["the cat", None, None, "a dog"]}
    groups, (finding,) = encode(encoder, gallery, len(one) + 3)
    assert finding.kind == "truncated" and [(g.first_item, len(g.media)) for g in groups if g.media] == [(2, 1)]
    whole = encode(encoder, gallery, 10**6)[0][0].sequences[0]
    assert [pair for group in groups for pair in targets(group.sequences[0])] == targets(whole)
    for row, cause in ((gallery, "a.png does not fit"), (dialogue("what", "a cat " * 9), "not a conversation")):
        groups, (finding,) = encode(encoder, row, len(one.media[0].tokens))
        assert (groups, finding.kind) == ([], "long") and cause in finding.cause


def test_token_ids_are_taken_as_they_are_or_refused(encoder):
    def encoded(*ids):
        return encode(encoder, TokenIds(np.array(ids, "<i4").tobytes(), "<i4"), 64)

    tokenizer = encoder.processor.tokenizer
    words = tokenizer.encode("the cat", add_special_tokens=False)
    (group,), findings = encoded(*words, tokenizer.eos_token_id)
    assert not findings and group.sequences[0].input_ids.tolist() == [*words, tokenizer.eos_token_id]
    assert group.sequences[0].supervised.equal(torch.arange(len(group)) > 0)
    assert "--append-eod" in encoded(*words, *words)[1][0].cause
    assert [encoded(*ids)[1][0].kind for ids in ((), words[:1])] == ["empty", "empty"]
    image_token = tokenizer.convert_tokens_to_ids(encoder.family.modalities["image"].feature_token(encoder.processor))
    for wrong in (-1, 10**6, image_token):
        groups, (finding,) = encoded(*words, wrong)
        assert (groups, finding.kind) == ([], "bad") and "the tokenizer of --hf-model" in finding.cause


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolVLM-256M-Instruct", "tiny"])
def test_a_long_text_is_tokenised_in_stretches_as_it_would_be_whole(tiny, monkeypatch, name):
    tokenizer = AutoTokenizer.from_pretrained(tiny("gemma3") if name == "tiny" else name)
    monkeypatch.setattr(tokenizing, "_STRETCH", 4000)
    monkeypatch.setattr(tokenizing, "_OVERLAP", 300)
    words = ["the", " cat", "  ", "\n\n", " dog.", " 12345", " a" * 9] + ["猫🐈", "é"] * (name != "tiny")
    tokenize, sizes = tokenizing.Tokenizing(tokenizer), []
    at_once = tokenize._at_once
    monkeypatch.setattr(tokenize, "_at_once", lambda text, add: sizes.append(len(text)) or at_once(text, add))
    text = "".join(random.Random(0).choices(words, k=5000))
    for given in (text, text + "a" * 9001 + text):
        (ids, offsets), whole = tokenize(given, True), tokenizer(given, return_offsets_mapping=True)
        assert (ids.tolist(), list(map(tuple, offsets.tolist()))) == (whole["input_ids"], whole["offset_mapping"])
        assert given != text or max(sizes) == 4000
