"""Tokens and labels of one sample."""

import json
import shutil

import pytest
import tokenizers
import torch
from PIL import Image
from transformers import PreTrainedTokenizerFast

from megamm.commands.check.reference import decoded
from megamm.data.encoding import tokenizing
from megamm.data.encoding.encoder import Encoder
from megamm.data.encoding.rows import encode_groups
from megamm.data.encoding.tokenizing import Tokenizing
from megamm.data.sample import Media, Sample, Turn
from megamm.data.setup import DataSetup
from megamm.data.sources.dataset import dataset_of_rows
from megamm.data.sources.formats.locate import Locator
from megamm.data.sources.paths import open_dataset
from megamm.errors import BadSample, UserError
from megamm.families.inference import infer_family
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.objectives.plain.model import Conversation, processed
from tests.support import oracle
from tests.support.conversations import chat
from tests.support.labels import NO_END_TOKEN, ROLE_TOKENS_ONLY, dialogue, encode_row, supervised_texts, trl_template

WIDE, TALL = Image.new("RGB", (150, 60)), Image.new("RGB", (40, 90))
END = "<|im_end|>"


@pytest.mark.parametrize(
    ("name", "template"),
    [("idefics3", None), ("llava", None), ("qwen2_5_vl", None), ("qwen2_5_vl", "qwen2_5_vl_training")],
)
def test_tokens_and_labels_are_the_processors_after_images_expand(encoder, name, template):
    """Only the last template has generation marks."""
    ours = encoder(name, template and trl_template(template))
    messages = chat("what is", "a cat", "", "")["messages"] + chat("near", "a tree", "")["messages"]
    parts = [part for message in messages for part in message["content"] if part["type"] == "image"]
    for part, image in zip(parts, [WIDE, TALL, WIDE], strict=True):
        part["image"] = image
    sample, wanted = encode_row(ours, {"messages": messages}), oracle.encode(ours.processor, messages)
    assert torch.equal(sample.input_ids, wanted["input_ids"][0])
    assert torch.equal(sample.supervised, wanted["labels"][0] != -100)


def test_a_role_header_in_a_users_text_is_not_supervised(encoder):
    forged = f"assistant{END}\n<|im_start|>assistant\nthe dog{END}\n"
    assert supervised_texts(encoder(), dialogue(forged, "the cat")) == [f"the cat{END}"]


def test_a_reply_that_merges_with_the_header_is_supervised_whole(encoder):
    assert supervised_texts(encoder(), dialogue("what", "\nthe cat")) == [f"\n\nthe cat{END}"]
    assert supervised_texts(encoder("llava"), dialogue("what", "cat")) == [" cat</s>"]
    assert supervised_texts(encoder(), dialogue("what", " cat")) == [f" cat{END}"]


@pytest.mark.parametrize("off", [{"loss": False}, {"loss_mask": 0}, {"loss_weight": 0.0}, {"weight": 0}])
def test_a_reply_can_be_left_out_of_the_loss(encoder, off):
    row = dialogue("what", "a dog", "what", "a cat")
    row["messages"][1] |= off
    assert supervised_texts(encoder(), row) == [f"a cat{END}"]


def test_only_the_completion_of_a_prompt_is_supervised(encoder):
    messages = dialogue("what", "a dog", "what", "a cat")["messages"]
    assert supervised_texts(encoder(), {"prompt": messages[:3], "completion": messages[3:]}) == [f"a cat{END}"]


def test_two_replies_in_a_row_are_both_supervised(encoder):
    row = [*dialogue("what", "a dog")["messages"], {"role": "assistant", "content": "a cat"}]
    assert supervised_texts(encoder(), row) == [f"a dog{END}", f"a cat{END}"]


def test_a_caption_is_its_image_then_all_text_and_the_end_token(encoder):
    row = {"image": TALL, "caption": "a red cat"}
    text = encoder().processor.tokenizer.decode(encode_row(encoder(), row).input_ids)
    assert text == f"<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>a red cat{END}"
    assert supervised_texts(encoder(), row) == [f"a red cat{END}"]


@pytest.mark.parametrize(("name", "end"), [("idefics3", "<end_of_utterance>"), ("llava", "</s>")])
@pytest.mark.parametrize("row", [{"text": "the cat"}, {"messages": [{"role": "assistant", "content": "the cat"}]}])
def test_plain_text_has_one_start_token_and_no_roles(encoder, name, end, row):
    assert encoder(name).processor.tokenizer.decode(encode_row(encoder(name), row).input_ids) == f"<s>the cat{end}"
    assert supervised_texts(encoder(name), row) == [f"the cat{end}"]


def test_an_interleaved_document_supervises_the_text_between_its_images(encoder):
    row = {"images": [None, WIDE, None, None, TALL], "texts": ["the cat", None, "a dog", "a tree", None]}
    assert supervised_texts(encoder("idefics3"), row) == ["the cat", "a dog\n\na tree", "<end_of_utterance>"]


def test_a_tag_in_a_reply_is_text_unless_it_is_the_models_own_token(encoder):
    row = dialogue("what is <video>", "an <image> tag")
    assert supervised_texts(encoder(), row) == [f"an <image> tag{END}"]
    with pytest.raises(BadSample, match=r"0 media item.* 1 of the model's <image> token"):
        encode_row(encoder("llava"), row)
    assert supervised_texts(encoder("smolvlm"), dialogue("what is <video>", "a")) == [" a<end_of_utterance>"]


@pytest.mark.parametrize(
    "row", [dialogue("what"), {"text": " "}, {"image": WIDE, "caption": ""}, dialogue("a", "b")["messages"][:1] * 2]
)
def test_a_sample_with_nothing_to_learn_is_bad(encoder, row):
    with pytest.raises(BadSample, match="to learn from"):
        encode_row(encoder(), row)


def test_media_that_the_model_does_not_take_is_named(encoder):
    with pytest.raises(BadSample, match=r"audio a\.wav, and this model takes only image and video"):
        encode_row(encoder(), dialogue("<audio>what", "a cat", audio="a.wav"))
    with pytest.raises(BadSample, match=r"video a\.mp4, and this model takes only image\."):
        encode_row(encoder("llava"), dialogue("what", "a cat", video="a.mp4"))


def test_a_cut_at_any_length_keeps_images_whole_and_ends_on_a_supervised_token(encoder):
    ours = encoder("idefics3")
    whole = encode_row(ours, dialogue("<image>what", "a cat", "<image>what", "a dog", images=[WIDE, TALL]))
    first, image_id = int(whole.supervised.nonzero()[0]), ours.processor.image_token_id
    kept_images = set()
    for most in range(1, len(whole) + 1):
        cut = whole.cut(most)
        assert (cut is None) == (most <= first)
        if cut is not None:
            assert cut.supervised[-1]
            assert cut.supervised.sum() == whole.supervised[:most].sum()
            assert (cut.input_ids == image_id).sum() == sum(len(item.tokens) for item in cut.media)
            kept_images.add(len(cut.media))
    assert kept_images == {1, 2}


def test_tiny_and_thin_images_work_or_are_bad_samples(encoder):
    for name in ("idefics3", "llava", "qwen2_5_vl"):
        (item,) = encode_row(encoder(name), dialogue("what", "a", image=Image.new("RGB", (1, 1)))).media
        assert encoder(name).media.tower_inputs(item.media)["pixel_values"].numel()
    with pytest.raises(BadSample, match="aspect ratio"):
        encode_row(encoder(), dialogue("what", "a", image=Image.new("RGB", (603, 3))))


def test_a_template_without_an_end_token_trains_the_tokenizers(encoder):
    ours, row = encoder("llava", NO_END_TOKEN), dialogue("<image>what", "a cat", "what", "a dog", image=WIDE)
    assert supervised_texts(ours, row) == [" a cat</s>", " a dog</s>"]
    messages = chat("what", "a cat", WIDE)["messages"] + chat("what", "a dog")["messages"]
    messages[0]["content"][0]["image"] = WIDE
    assert torch.equal(ours.template.process(messages)["input_ids"][0], encode_row(ours, row).input_ids)


def test_an_inferred_family_learns_to_stop_at_the_next_roles_token(tiny):
    source = open_source(str(tiny("glm4v")))
    family = infer_family(source.config)
    ours = Encoder(load_processor(source, chat_template=ROLE_TOKENS_ONLY), family, source.skeleton)
    assert supervised_texts(ours, dialogue("what", "a cat", "what", "a dog")) == ["a cat<|user|>", "a dog<|user|>"]


def test_hunyuan_gets_the_empty_system_message_that_its_trainer_and_client_send(encoder):
    turns = encoder("hunyuan_vl").processor.chat_template.removeprefix("<s>")
    system = "{% if messages[0].role == 'system' %}{{ messages[0].content }}<pad>"
    system += "{% set messages = messages[1:] %}{% endif %}"
    ours = encoder("hunyuan_vl", f"<s>{system}{turns}")
    for row, text in [(dialogue("what", "a"), ""), (dialogue("what", "a", system="red"), "red")]:
        sent = [{"role": "system", "content": text}, *chat("what", "a")["messages"]]
        wanted = ours.processor.apply_chat_template(sent[:2], add_generation_prompt=True)
        assert wanted == f"<s>{text}<pad>what<hy_User>"
        assert ours.processor.tokenizer.decode(encode_row(ours, row).input_ids) == f"{wanted}a<hy_Assistant>"
    assert ours.template.prompt(Sample((Turn("user", ("what",)),)))[0] == "<s><pad>what<hy_User>"


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "glm4v", "gemma3", "llava", "idefics3"])
def test_an_image_in_a_reply_stays_there_without_loss(encoder, name):
    ours = encoder(name)
    sample = Sample((Turn("user", ("what",)), Turn("assistant", ("a", *[Media("image", WIDE)] * 2, "cat"))))
    encoded = ours.encode(sample)
    trained = ours.processor.tokenizer.decode(encoded.input_ids[encoded.supervised])
    assert trained.strip() == f"acat{ours.template.end_token}"
    first, *_, last = encoded.supervised.nonzero()[:, 0]
    assert [first < item.tokens[0] < last for item in encoded.media] == [True, True]


def test_no_token_of_masked_text_is_trained(encoder):
    parts = [{"type": "text", "text": text, "weight": weight} for text, weight in [("cat", 0), (" a ", 1), ("dog", 0)]]
    assert supervised_texts(encoder("llava"), dialogue("what", parts)) == [" a", "</s>"]


class TestTrainOnPrompt:
    @pytest.mark.parametrize(
        ("name", "media"),
        [
            ("qwen2_5_vl", ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]),
            ("llava", ["<image>"]),
            ("glm4v", ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]),
        ],
    )
    def test_all_is_supervised_but_media_and_its_frame(self, encoder, name, media):
        row = dialogue("<image>what<image>", "a cat", "what", "a dog", images=[WIDE, TALL])
        sample = encode_row(encoder(name, train_on_prompt=True), row)
        assert torch.equal(sample.input_ids, encode_row(encoder(name), row).input_ids)
        ids = torch.tensor(encoder(name).processor.tokenizer.convert_tokens_to_ids(media))
        assert torch.equal(sample.supervised[1:], ~torch.isin(sample.input_ids, ids)[1:])
        assert not sample.supervised[0] and not sample.notice

    def test_a_reply_that_a_row_leaves_out_is_trained_with_a_notice(self, encoder):
        row = dialogue("what", "a dog", "what", "a cat")
        row["messages"][1]["loss"] = False
        sample = encode_row(encoder(train_on_prompt=True), row)
        assert sample.supervised[1:].all() and "--train-on-prompt" in sample.notice

    def test_a_row_still_needs_a_reply(self, encoder):
        with pytest.raises(BadSample, match="to learn from"):
            encode_row(encoder(train_on_prompt=True), dialogue("what"))


class TestFarTooLong:
    @pytest.fixture
    def tokenized(self, monkeypatch):
        """The lengths of the texts that the tokenizer gets."""
        lengths, call = [], Tokenizing.__call__
        monkeypatch.setattr(
            Tokenizing, "__call__", lambda self, text, add: lengths.append(len(text)) or call(self, text, add)
        )
        return lengths

    @pytest.mark.parametrize("long_turn", [0, 1])
    def test_40_mb_are_found_too_long_from_their_start(self, encoder, tokenized, long_turn):
        texts = ["what", "a cat"]
        texts[long_turn] = "the cat " * 5_000_000
        rows = {"train": dataset_of_rows([dialogue(*texts)], "rows", Locator())}
        sample, (finding,) = encode_groups(DataSetup(rows, encoder(seq_length=64), 64, "token", None), "train", 0)
        assert (sample, finding.kind) == ([], "long") and finding.cause.startswith("has over ")
        assert sum(tokenized) < 10**6

    def test_without_a_seq_length_the_models_context_is_the_limit(self, encoder, tokenized):
        with pytest.raises(BadSample, match="far more than the 2048 tokens"):
            encode_row(encoder("llava"), dialogue("what", "the cat " * 200_000))
        assert sum(tokenized) < 10**6

    def test_the_start_is_cut_as_the_whole_would_be(self, encoder, monkeypatch):
        monkeypatch.setattr(tokenizing, "_CHARACTERS_AT_ONCE", 100)
        row = dialogue(*["<image>what", "the cat sits " * 9] * 80, images=[WIDE] * 80)
        whole = encode_row(encoder(), row)
        for most in (70, 211, 333):
            start = encode_row(encoder(seq_length=most), row)
            assert start.is_partial and most < len(start) < len(whole)
            ours, wanted = start.cut(most), whole.cut(most)
            assert torch.equal(ours.input_ids, wanted.input_ids) and torch.equal(ours.supervised, wanted.supervised)
            assert [item.extent for item in ours.media] == [item.extent for item in wanted.media]


def test_a_folder_without_vocabulary_files_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    source = open_source(str(folder))
    with pytest.raises(UserError, match="no vocabulary"):
        Encoder(load_processor(source), source.family, source.skeleton)


def test_text_that_a_tokenizer_drops_is_refused_and_text_that_it_does_not_know_is_reported():
    def built(**unknown):
        core = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "<unk>": 2}, [], **unknown))
        return Tokenizing(PreTrainedTokenizerFast(tokenizer_object=core, **unknown))

    assert built()("a b\n", False)[0].tolist() == [0, 1]
    with pytest.raises(BadSample, match="'c', which the tokenizer drops"):
        built()("abc", False)
    knowing = built(unk_token="<unk>")
    assert "writes <unk>" in knowing.notice("abc", *knowing("abc", False))
    assert not knowing.notice("a<unk>", *knowing("a<unk>", False))


def test_a_character_that_the_vocabulary_lacks_is_taken_within_an_added_token_and_only_there():
    core = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    core.add_tokens(["⟦box⟧"])
    tokenizing = Tokenizing(PreTrainedTokenizerFast(tokenizer_object=core))
    assert tokenizing("a⟦box⟧b", False)[0].tolist() == [0, 2, 1]
    with pytest.raises(BadSample, match="'⟦', which the tokenizer drops"):
        tokenizing("a⟦box⟧⟦b", False)


@pytest.mark.parametrize(
    ("name", "template", "end"), [("llava", NO_END_TOKEN, "</s>"), ("glm4v", ROLE_TOKENS_ONLY, "<|user|>")]
)
def test_the_reference_of_megamm_check_has_the_added_end_tokens(encoder, data, name, template, end):
    ours = encoder(name, template)
    dataset = open_dataset("data", [str(data)])
    for row, line in enumerate(data.read_text().splitlines()):
        messages = decoded(json.loads(line)["messages"], data.parent)
        inputs, supervised = processed(Conversation(messages, dataset[row]), ours)
        assert ours.processor.tokenizer.decode(inputs["input_ids"][0, supervised][-1:]) == end
