"""The student's own replies, and what it learns from them, are those of plain transformers and TRL."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from megamm import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.objectives.distillation.on_policy import is_on_policy
from tests.support import oracle
from tests.support.adapters import save_adapter, trained_parameters
from tests.support.conversations import chat, noise_image, write_conversations, write_rows
from tests.support.launch import train, words
from tests.support.layouts import FSDP, FULL, INTERLEAVED, OVERLAPPED, SP, UNPACKED, cp, ep, pp, tp
from tests.support.on_policy import BASE, STEPS, PlainStudent, assert_trains_alike, question_of
from tests.support.replies import read_lines, with_many_ends
from tests.support.tensors import assert_identical

OTHER = {"num_hidden_layers": 5, "intermediate_size": 40, "num_key_value_heads": 1}
FEWER_TOKENS = json.dumps({"size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}})
DOCUMENT, DOCUMENTS_ROW = "a red cat sits near the dog", 4


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Conversations of one turn or two, and the same with a document among them."""
    folder = tmp_path_factory.mktemp("rows")
    lines = read_lines(conversations := write_conversations(folder / "conversations.jsonl"))
    lines.insert(DOCUMENTS_ROW, {"text": DOCUMENT})
    return conversations, write_rows(folder / "rows.jsonl", lines)


def pairs_of(model, rows):
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(DOCUMENT + tokenizer.eos_token, return_tensors="pt")["input_ids"]
    document = {"input_ids": ids, "labels": ids.index_fill(1, torch.tensor(0), -100)}
    pairs = list(
        zip(oracle.load_samples(model, rows[0]), oracle.load_samples(model, rows[0], FEWER_TOKENS), strict=True)
    )
    pairs.insert(DOCUMENTS_ROW, (document, document))
    return pairs


@pytest.mark.parametrize(
    ("name", "lora", "ranks", "flags", "settings"),
    [
        ("qwen3_vl", False, 4, f"{pp(2)} {INTERLEAVED} {cp(2)} {FULL} {OVERLAPPED}", {"kind": "reverse-kl"}),
        ("qwen3_vl", True, 2, f"{tp(2)} {SP} --tower-cache-gib 1", {"temperature": 0}),
        ("qwen3_vl_moe", False, 2, f"{FSDP} {ep(2)} --loss-normalization sqrt", {"kind": "jsd", "power": 0.5}),
        # In the last step, one replica has only the document.
        (
            "qwen3_vl",
            False,
            2,
            f"{OVERLAPPED} {UNPACKED} --global-batch-size 2 --balance-towers --streaming --num-workers 1",
            {"temperature": 0.3},
        ),
    ],
)
def test_steps_on_its_own_replies_and_on_the_datas(tmp_path, tiny, rows, name, lora, ranks, flags, settings):
    """The teacher makes fewer image tokens, and has no rows for the student's last ids."""
    model, teacher = with_many_ends(tiny(name, vocab_size=400), tmp_path / "model"), tiny("qwen3_vl", **OTHER)
    student = save_adapter(model, tmp_path / "adapter") if lora else oracle.load_model(model)
    flags = [BASE, flags, "--teacher-model", teacher, f"--teacher-processor-kwargs '{FEWER_TOKENS}'"]
    flags += [
        f"--kd-loss {settings.get('kind', 'forward-kl')} --kd-sample-temperature {settings.get('temperature', 1)}"
    ]
    flags += ["--lora-load", tmp_path / "adapter"] if lora else []
    flags += ["--moe-aux-loss-coeff 0"] if "moe" in name else []
    inputs = ("--hf-model", model, "--train-data-path", rows[1])
    run = train(tmp_path, *inputs, *flags, ranks=ranks, record=STEPS, reuse=True).succeeded()

    plain = PlainStudent(model, student, oracle.load_model(teacher), **settings)
    parameters = trained_parameters(student) if lora else dict(student.named_parameters())
    assert_trains_alike(run, plain, pairs_of(tiny(name, vocab_size=400), rows), parameters)
    assert run.outputs[0].count("leaves some rows their own text, such as") == 1


def test_a_reply_that_does_not_end_is_cut_at_the_sequences_length(tmp_path, tiny):
    model, teacher = with_many_ends(tiny("qwen3_vl"), tmp_path / "model"), tiny("qwen3_vl", **OTHER)
    data = write_rows(tmp_path / "rows.jsonl", [chat(f"what is a {word}", "a") for word in ("cat", "dog", "tree")])
    samples, student = oracle.load_samples(model, data), oracle.load_model(model)
    length = max(sample["input_ids"].numel() for sample in samples)
    assert length - question_of(samples[0])["input_ids"].numel() < 5
    flags = ("--hf-model", model, "--teacher-model", teacher, "--train-data-path", data, BASE, "--seq-length", length)
    run = train(tmp_path, *flags, record=STEPS, reuse=True).succeeded()
    plain = PlainStudent(model, student, oracle.load_model(teacher), length=length)
    assert_trains_alike(run, plain, [(x, x) for x in samples], dict(student.named_parameters()))
    assert run.steps[0]["unended_replies"] > 0


def test_rows_that_it_cannot_answer_keep_their_text(tmp_path, tiny):
    model, image = tiny("qwen3_vl"), noise_image(tmp_path / "a.png", (64, 64))
    late_image, no_room = chat("what", "a cat"), chat("what", "a dog")
    late_image["messages"] += chat("and", "", image)["messages"][:1]
    no_room["messages"] += chat("a cat " * 200, "a")["messages"]
    flags = ("--hf-model", model, "--teacher-model", tiny("qwen3_vl", **OTHER), BASE, UNPACKED, "--train-iters 1")
    flags += ("--on-long-sample truncate --train-data-path", write_rows(tmp_path / "rows.jsonl", [late_image, no_room]))
    asked, without = (train(tmp_path, *flags, "--kd-on-policy", share, reuse=True).succeeded() for share in (1, 0))
    assert (asked.steps[0]["on_policy"], asked.steps[0]["loss"]) == (0, without.steps[0]["loss"])
    assert "line 1: has media after its last question" in asked.outputs[0]


def test_it_resumes_bit_for_bit_and_takes_the_same_rows_as_without(tmp_path, tiny, data):
    model = with_many_ends(tiny("qwen3_vl", attention_dropout=0.2), tmp_path / "model")
    flags = ("--hf-model", model, "--teacher-model", tiny("qwen3_vl", **OTHER), "--train-data-path", data)
    flags += (BASE.replace("--no-shuffle", ""), "--train-iters 4 --global-batch-size 2 --mtp-num-layers 1")
    whole = train(tmp_path, *flags, "--export-hf", tmp_path / "whole", reuse=True).succeeded()
    saving = ("--save", tmp_path / "saved", "--load", tmp_path / "saved", "--export-hf", tmp_path / "resumed")
    first = train(tmp_path, *flags, *saving, "--exit-interval 2", reuse=True).succeeded()
    second = train(tmp_path, *flags, *saving).succeeded()
    without = train(tmp_path, *flags, "--kd-on-policy 0", reuse=True).succeeded()

    def figures(run, *names):
        return [[line[name] for name in names] for line in run.steps]

    names = ("loss", "distill_loss", "mtp_loss_1", "grad_norm", "tokens", "on_policy")
    assert figures(first, *names) + figures(second, *names) == figures(whole, *names)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    assert figures(whole, "on_policy") == [[1], [0], [1], [1]] and "on_policy" not in without.steps[0]
    assert figures(whole, "samples") == figures(without, "samples")
    assert whole.steps[1]["tokens"] == without.steps[1]["tokens"]


def test_the_share_of_steps_is_the_one_asked_for():
    counts = {share: sum(is_on_policy(1234, step, share) for step in range(4000)) for share in (0, 0.25, 1)}
    assert counts == {0: 0, 0.25: pytest.approx(1000, abs=80), 1: 4000}


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--kd-on-policy 1", "--kd-on-policy needs --teacher-model"),
        ("--kd-on-policy 1 --teacher-logits stored", "--kd-on-policy needs --teacher-model"),
        ("--kd-on-policy 1.5 --teacher-model t", "from 0 to 1"),
        ("--kd-on-policy 1 --teacher-model t --train-on-prompt", "cannot be combined with --train-on-prompt"),
        ("--kd-on-policy 1 --teacher-model t --fixed-shapes", "cannot be combined with --fixed-shapes"),
        ("--kd-max-new-tokens 8 --teacher-model t", "needs --kd-on-policy"),
    ],
)
def test_what_cannot_work_is_refused(flags, phrase):
    base = "--hf-model m --data-path rows --seq-length 64 --lr 1e-3 --train-iters 1"
    with pytest.raises(UserError, match=phrase):
        check_flags(parse_flags(words(base, flags)))
