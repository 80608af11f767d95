import dataclasses
import gzip
import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megamm.commands.label import command
from megamm.data.encoding.chat.ending import Ending
from megamm.errors import BadSample, TeacherMismatch, UserError
from megamm.hf.tokenizer_comparison import tokenizer_difference
from megamm.losses.distillation import online_distillation
from megamm.losses.divergence import Divergence
from megamm.losses.head import Head
from megamm.losses.offline_distillation import offline_distillation
from megamm.objectives.distillation.flags import DIVERGENCES
from megamm.objectives.distillation.stored.sample_key import sample_key
from tests.support import oracle
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.labels import NO_END_TOKEN, dialogue
from tests.support.launch import words
from tests.support.teachers import Student, rows_of


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2_5_vl")


def labelled(model, data, folder, flags):
    command.run(words("--teacher-model", model, "--data-path", data, "--output", folder, flags))
    return folder


@pytest.fixture(scope="module")
def logits(model, data, tmp_path_factory):
    return labelled(model, data, tmp_path_factory.mktemp("logits"), "--top-k 4 --micro-batch-size 1")


@pytest.fixture
def moved(data, tmp_path):
    return shutil.copytree(data.parent, tmp_path / "moved") / data.name


def test_rows_are_found_after_moving_shuffling_and_cutting_and_with_other_image_sizes(model, data, logits, moved):
    wanted = Student(model, data).read(logits)
    student = Student(model, write_rows(moved, rows_of(moved)[::-1]), max_pixels=28 * 28)
    assert len(student.encoder.encode(student.dataset[11])) < len(oracle.load_samples(model, data)[0]["labels"][0])
    for ours, theirs in zip(student.read(logits), wanted[::-1], strict=True):
        assert torch.equal(ours.logprobs, theirs.logprobs)
    cut = student.open(logits).lookup(student.dataset[11], student.targets(11)[:2], 11)
    assert torch.equal(cut.logprobs, wanted[0].logprobs[:2])


def test_logits_for_prompts_are_stored_and_read_only_with_the_flag(model, data, logits, tmp_path):
    with pytest.raises(UserError, match=r"line 1: was labelled in .* without --train-on-prompt"):
        Student(model, data, train_on_prompt=True).read(logits)
    folder = labelled(model, data, tmp_path, "--top-k 4 --train-on-prompt")
    with pytest.raises(UserError, match=r"line 1: was labelled in .* with --train-on-prompt"):
        Student(model, data).read(folder)
    student, sample = Student(model, data, train_on_prompt=True), oracle.load_samples(model, data)[0]
    inputs = {name: x for name, x in sample.items() if name != "labels"}
    scores = oracle.load_model(model)(**inputs).logits[0, :-1].log_softmax(1)
    is_text = oracle.with_prompt_labels(student.encoder.processor, sample)["labels"][0, 1:] != -100
    torch.testing.assert_close(student.read(folder)[0].logprobs, scores[is_text].topk(4).values, rtol=1e-5, atol=0)


def test_logits_that_were_stored_without_the_end_token_serve_the_other_tokens(tiny, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [dialogue("what", "a cat", "what", "a dog")])
    (tmp_path / "t.jinja").write_text(NO_END_TOKEN)
    with monkeypatch.context() as as_released:
        as_released.setattr(Ending, "after", lambda self, text, place: (place, ""))
        folder = labelled(tiny("llava"), data, tmp_path / "out", f"--top-k 2 --chat-template {tmp_path}/t.jinja")
    student = Student(tiny("llava"), data, chat_template=NO_END_TOKEN)
    (top,) = student.read(folder)
    ends = student.targets(0) == student.encoder.processor.tokenizer.eos_token_id
    assert ends.sum() == 2 and torch.equal((top.ids < 0).all(1), ends)


def test_other_text_or_another_image_is_refused_at_the_first_row_that_differs(model, logits, moved):
    rows = rows_of(moved)
    for row in (9, 11):
        rows[row]["messages"][0]["content"][-1]["text"] += "?"
    student = Student(model, write_rows(moved, rows))
    with pytest.raises(UserError, match=r"line 10: .*other data"):
        student.read(logits)
    student.open(logits).check_rows(0, 2)
    with pytest.raises(UserError, match="line 10"):
        student.open(logits).check_rows(1, 2)
    noise_image(moved.with_name("train-2-1.png"), (40, 40))
    with pytest.raises(TeacherMismatch, match="other data"):
        student.lookup(student.open(logits), 2)


def test_another_tokenizer_or_template_is_refused_at_the_first_row_that_differs(tiny, model, data, logits):
    template = Student(model, data).encoder.processor.chat_template
    Student(model, data, chat_template=template + "{# the same text #}").read(logits)
    with pytest.raises(UserError, match=r"line 2: .*another chat template"):
        only_for_text = "{% if messages[0].content | length == 1 %}!{% endif %}"
        Student(model, data, chat_template=only_for_text + template).read(logits)
    with pytest.raises(UserError, match=r"line 1: .*another tokenizer"):
        Student(tiny("llava"), data).read(logits)
    student = Student(model, data)
    student.encoder.processor.tokenizer.add_tokens(["<new>"])
    with pytest.raises(UserError, match=r"line 1 and all other rows: .*another tokenizer"):
        student.read(logits)


def test_another_temperature_a_newer_version_and_a_lost_shard_are_refused(model, data, logits, tmp_path):
    student, copy = Student(model, data), shutil.copytree(logits, tmp_path / "copy")
    with pytest.raises(UserError, match=r"Pass --kd-temperature 1\.0"):
        student.open(copy, 2.0)
    max(copy.glob("logits-*")).write_bytes(b"")
    with pytest.raises(UserError, match="safetensors cannot be read"):
        student.open(copy).check_rows()
    (copy / "teacher-logits.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="version 2"):
        student.open(copy)


@torch.no_grad()
def test_the_whole_vocabulary_stored_equals_online_at_any_temperature(model, data, tmp_path):
    student, plain = Student(model, data), oracle.load_model(model)
    top = student.read(labelled(model, data, tmp_path, "--top-k 100000 --kd-temperature 2"), 0.8)[0]
    sample = dict(oracle.load_samples(model, data)[0])
    predicting = sample.pop("labels")[0, 1:] != -100
    teacher = plain.model(**sample).last_hidden_state[0, :-1][predicting], Head.whole(plain.lm_head.weight)
    torch.manual_seed(0)
    ours = torch.randn(len(top), 8), Head.whole(torch.randn(student.vocabulary, 8)), student.targets(0)
    for kind in DIVERGENCES:
        options = Divergence(student.vocabulary, kind, 0.8)
        online = online_distillation(*ours, *teacher, options)
        torch.testing.assert_close(offline_distillation(*ours, top, options), online, rtol=1e-5, atol=0)


def test_the_key_of_version_1_does_not_change(model, tmp_path):
    (tmp_path / "a.png").write_bytes(b"image")
    sample = Student(model, write_rows(tmp_path / "data.jsonl", [chat("q", "a", "a.png")])).dataset[0]
    assert sample_key(sample) == (-5688566691513576249, 1732386096237286207)
    assert sample_key(dataclasses.replace(sample, turns=sample.turns[::-1])) != sample_key(sample)


def test_tokenizers_must_agree_in_tokens_and_in_splitting(tiny, model):
    ours = AutoTokenizer.from_pretrained(model)
    assert tokenizer_difference(AutoTokenizer.from_pretrained(model), ours) is None
    assert "'</s>' for the teacher and '<|im_end|>'" in tokenizer_difference(
        AutoTokenizer.from_pretrained(tiny("llava")), ours
    )
    description = json.loads(ours.backend_tokenizer.to_str())
    description["normalizer"] = {"type": "Lowercase"}
    other = PreTrainedTokenizerFast(tokenizer_object=type(ours.backend_tokenizer).from_str(json.dumps(description)))
    assert "split text differently" in tokenizer_difference(other, ours)


class TestEasyDistill:
    @pytest.fixture
    def student(self, model, tmp_path):
        noise_image(tmp_path / "a.png", (40, 40))
        rows = [chat("<image>what is", "a cat", "a.png")["messages"], chat("what", "the dog runs")["messages"]]
        rows[0].append({"role": "assistant", "content": [{"type": "text", "text": "a small red house"}]})
        (tmp_path / "data.json").write_text(json.dumps(rows, indent=4))
        return Student(model, tmp_path / "data.json")

    @pytest.fixture
    def lines(self, student):
        tokenizer = student.encoder.processor.tokenizer
        replies = (tokenizer(f"{text}<|im_end|>")["input_ids"] for text in ("a small red house", "the dog runs"))
        return [[{token: 0.5, 3: 0.25} if place else {token: 1.0} for place, token in enumerate(r)] for r in replies]

    def test_the_last_reply_gets_the_probabilities_of_its_line(self, student, lines, tmp_path):
        text = write_rows(tmp_path / "logits.json", lines).read_text()
        (tmp_path / "windows.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n\r\n").encode("utf-8-sig")))
        for name in ("logits.json", "windows.gz"):
            (top, _), count = student.read(tmp_path / name), len(lines[0])
            assert (top.ids >= 0).any(1).tolist() == [False] * (len(top) - count) + [True] * count and len(top) > count
            assert torch.equal(top.ids[(top.ids >= 0).any(1), 0], student.targets(0)[-count:])
            torch.testing.assert_close(top.logprobs[-1].exp(), torch.tensor([0.5, 0.25]))
            torch.testing.assert_close(top.tail[-count:].exp(), torch.tensor([0] + [0.25] * (count - 1)))
        cut = student.open(tmp_path / "logits.json").lookup(student.dataset[0], student.targets(0)[:-2], 0)
        assert torch.equal(cut.ids, top.ids[:-2])

    def test_prompts_that_are_trained_get_no_probabilities(self, model, student, lines, tmp_path):
        path, on_prompt = write_rows(tmp_path / "logits.json", lines), Student(model, tmp_path / "data.json", True)
        top, targets = on_prompt.read(path)[0], on_prompt.targets(0)
        known = (top.ids >= 0).any(1)
        assert len(top) == len(targets) > len(student.targets(0))
        assert known.tolist() == [False] * (len(top) - len(lines[0]) - 1) + [True] * len(lines[0]) + [False]
        assert torch.equal(top.ids[known, 0], targets[known])

    def test_a_split_keeps_the_files_row_numbers(self, student, lines, tmp_path):
        student.dataset = student.dataset.split([1, 1])[1]
        (top,) = student.read(write_rows(tmp_path / "logits.json", lines))
        assert torch.equal(top.ids[:, 0], student.targets(0)) and len(top) == len(lines[1])

    def test_a_reply_may_lack_its_end_token_but_not_its_first(self, student, lines, tmp_path):
        top = student.read(write_rows(tmp_path / "logits.json", [lines[0], lines[1][:-1]]))[1]
        assert (top.ids >= 0).any(1).tolist() == [True] * (len(top) - 1) + [False]
        with pytest.raises(BadSample, match=f"last reply of {len(top)} tokens, and line 2 .* has {len(top) - 1}"):
            student.read(write_rows(tmp_path / "logits.json", [lines[0], lines[1][1:]]))

    @pytest.mark.parametrize(
        ("second", "message"),
        [
            ([], "has 1 lines, and data.json has 2 rows"),
            ([[{"999": 0.5}]], "row 2: line 2 .* token id 999"),
            ([[{"5": -0.7}]], "not probabilities"),
            ([[{"5": 0.7, "6": 0.7}]], "not probabilities"),
            ([[{"cat": 0.5}]], "not an array"),
            ([{"5": 0.5}], "not an array"),
        ],
    )
    def test_a_file_that_does_not_fit_is_refused(self, student, lines, tmp_path, second, message):
        path = write_rows(tmp_path / "logits.json", [lines[0], *second])
        with pytest.raises(UserError, match=message):
            student.read(path)
        with pytest.raises(UserError, match="at temperature 1"):
            student.open(path, 2.0)
