"""Distillation in training equals the formulas on two plain Hugging Face models' full logits."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoProcessor

from tests.support import oracle
from tests.support.adapters import load_adapter, save_adapter, trained_parameters
from tests.support.conversations import write_conversations, write_rows
from tests.support.frozen_step import FROZEN_STEP, SHUFFLED, assert_matches, train_frozen
from tests.support.launch import command, train
from tests.support.layouts import FIRST_STAGE, FSDP, FULL, INTERLEAVED, OVERLAPPED, SP, UNPACKED, cp, ep, pp, tp

# Deeper, with other heads and another padded vocabulary.
OTHER = {"num_hidden_layers": 5, "intermediate_size": 40, "num_key_value_heads": 1, "vocab_size": 400}
FEWER_TOKENS = {"size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}}


def reply_logits(model, sample):
    logits = model(**{name: x for name, x in sample.items() if name != "labels"}, use_cache=False).logits
    return logits[0, :-1][sample["labels"][0, 1:] != -100].double()


def kl(first, second):
    return (first.exp() * (first - second)).sum(1).mean()


def distilled_losses(student, teacher, kind, pairs, top_k=None):
    """At ratio 0.7 and temperature 2."""
    ours = torch.cat([reply_logits(student, sample) for sample, _ in pairs])
    with torch.no_grad():
        theirs = torch.cat([reply_logits(teacher, sample) for _, sample in pairs])
    ce = F.cross_entropy(ours, torch.cat([sample["labels"][sample["labels"] != -100] for sample, _ in pairs]))
    shared = min(ours.shape[1], theirs.shape[1])
    s, t = ((logits[:, :shared] / 2).log_softmax(1) for logits in (ours, theirs))
    if top_k:
        ids = t.topk(top_k).indices
        s, t = (torch.cat([x.gather(1, ids), (1 - x.gather(1, ids).exp().sum(1, True)).log()], 1) for x in (s, t))
    mixture = ((s.exp() + t.exp()) / 2).log()
    divergence = {"forward-kl": kl(t, s), "reverse-kl": kl(s, t), "jsd": (kl(s, mixture) + kl(t, mixture)) / 2}[kind]
    return {"loss": 0.3 * ce + 0.7 * 4 * divergence, "ce_loss": ce, "distill_loss": divergence}


def flags_for(kind):
    return f"--kd-ratio 0.7 --kd-temperature 2 --kd-loss {kind}"


@pytest.mark.parametrize(
    ("names", "kind", "lora", "ranks", "flags"),
    [
        (("qwen3_vl", "qwen3_vl"), "forward-kl", False, 1, ""),
        (("qwen3_vl", "qwen3_vl"), "jsd", False, 3, tp(3)),
        (("qwen3_vl", "qwen3_vl_moe"), "reverse-kl", True, 2, f"{FSDP} {ep(2)} {UNPACKED}"),
        (("qwen3_vl", "qwen3_vl"), "reverse-kl", False, 4, f"{pp(2)} {INTERLEAVED} {cp(2)} {FULL} {UNPACKED}"),
        (("qwen3_vl", "qwen3_vl_moe"), "forward-kl", True, 4, f"{tp(2)} {SP} {pp(2)} {ep(2)} {FIRST_STAGE}"),
        (("qwen3_5_moe", "qwen3_5"), "jsd", False, 2, f"{ep(2)} {OVERLAPPED}"),
    ],
)
def test_a_teacher_of_other_sizes_beside_the_student(tmp_path, tiny, data, names, kind, lora, ranks, flags):
    """It also makes another number of image tokens."""
    folders = tiny(names[0]), tiny(names[1], **({"vocab_size": 400} if names[1] == "qwen3_5" else OTHER))
    student = save_adapter(folders[0], tmp_path / "adapter") if lora else oracle.load_model(folders[0])
    flags = [flags, flags_for(kind), "--teacher-model", folders[1], *["--lora-load", tmp_path / "adapter"] * lora]
    flags += ["--teacher-processor-kwargs", f"'{json.dumps(FEWER_TOKENS)}'"]
    if names[1] == "qwen3_5":  # whose own template frames replies otherwise
        flags += ["--chat-template", folders[0] / "chat_template.jinja"]
    run = train_frozen(tmp_path, folders[0], data, *flags, ranks=ranks, base=SHUFFLED)

    own, other = oracle.load_samples(folders[0], data), oracle.load_samples(folders[0], data, json.dumps(FEWER_TOKENS))
    assert any(a["input_ids"].shape != b["input_ids"].shape for a, b in zip(own, other, strict=True))
    parameters = trained_parameters(student) if lora else dict(student.named_parameters())
    losses = functools.partial(distilled_losses, student, oracle.load_model(folders[1]), kind)
    assert_matches(run, list(zip(own, other, strict=True)), parameters, losses)


def test_a_teacher_equal_to_the_student_gives_no_divergence(tmp_path, tiny, data):
    model = tiny("qwen2_5_vl")
    run = train_frozen(tmp_path, model, data, "--teacher-model", model, "--kd-ratio 1 --valid-data-path", data)
    assert all(abs(line["loss"]) < 1e-7 and line["grad_norm"] < 1e-5 < line["ce_loss"] for line in run.steps)
    assert abs(run.lines[-1]["valid_distill_loss"]) < 1e-7


@pytest.fixture(scope="module")
def label(tmp_path_factory, tiny, data):
    @functools.cache
    def stored(k):
        folder = tmp_path_factory.mktemp("logits")
        flags = ("--data-path", data, "--output", folder / "out", f"--top-k {k} --kd-temperature 2")
        command(folder, "label --teacher-model", tiny("qwen3_vl", **OTHER), *flags).succeeded()
        return folder / "out"

    return stored


@pytest.mark.parametrize(
    ("k", "kind", "ranks", "flags"),
    [(400, "reverse-kl", 2, pp(2)), (8, "forward-kl", 4, f"{tp(2)} {SP} {cp(2)}"), (8, "jsd", 2, FSDP)],
)
def test_stored_logits_give_the_same_loss_with_one_bucket_for_the_rest(
    tmp_path, tiny, data, label, k, kind, ranks, flags
):
    """With the whole vocabulary, the reference is the one that the online teacher is held to."""
    folder = tiny("qwen3_vl", **({} if k == 400 else {"vocab_size": 400}))
    run = train_frozen(
        tmp_path, folder, data, "--teacher-logits", label(k), flags_for(kind), flags, ranks=ranks, base=SHUFFLED
    )
    student, teacher = oracle.load_model(folder), oracle.load_model(tiny("qwen3_vl", **OTHER))
    losses = functools.partial(distilled_losses, student, teacher, kind, top_k=k % 400)
    assert_matches(run, [(x, x) for x in oracle.load_samples(folder, data)], dict(student.named_parameters()), losses)


def test_teachers_that_do_not_belong_are_refused_on_every_rank(tmp_path, tiny, data, label):
    student = ("--hf-model", tiny("qwen3_vl"), FROZEN_STEP, "--kd-temperature 2 --train-data-path")
    other = write_conversations(tmp_path / "other.jsonl", seed=1)
    train(tmp_path, *student, other, "--teacher-logits", label(8), pp(2), ranks=2).refused("other.jsonl", "other data")
    train(tmp_path, *student, data, "--teacher-model", tiny("llava")).refused("another tokenizer")
    hybrids = ("--hf-model", tiny("qwen3_5"), "--teacher-model", tiny("qwen3_5_moe"))
    train(tmp_path, *student, data, *hybrids).refused("train.jsonl", "other reply tokens")


def test_an_easydistill_job_trains_an_adapter_from_its_logits(tmp_path, tiny):
    model, pairs = tiny("qwen3_vl"), [("what is", "a red cat"), ("the dog", "sits near a tree")]
    rows = [
        [
            {"role": "user", "content": [{"type": "text", "text": q}]},
            {"role": "assistant", "content": [{"type": "text", "text": a}]},
        ]
        for q, a in pairs
    ]
    (tmp_path / "labeled.json").write_text(json.dumps(rows, indent=2))
    samples = [oracle.encode(AutoProcessor.from_pretrained(model), row) for row in rows]
    teacher, student = oracle.load_model(tiny("qwen3_vl", num_hidden_layers=2)), oracle.load_model(model)
    tops = [reply_logits(teacher, sample).softmax(1).topk(5) for sample in samples]
    lines = [[dict(zip(i.tolist(), p.tolist(), strict=True)) for p, i in zip(*top, strict=True)] for top in tops]
    job = {
        "job_type": "mmkd_white_box",
        "dataset": {
            "labeled_path": str(tmp_path / "labeled.json"),
            "logits_path": str(write_rows(tmp_path / "logits.jsonl", lines)),
        },
        "models": {"student": str(model)},
        "distillation": {"kd_ratio": 0.5, "max_seq_length": 128, "distillation_type": "forward_kld"},
        "training": {
            "output_dir": str(tmp_path / "out"),
            "num_train_epochs": 2,
            "per_device_train_batch_size": 2,
            "learning_rate": 1e-2,
            "lora_rank": 4,
        },
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    run = train(tmp_path, "--config", tmp_path / "job.json", "--num-workers 1").succeeded()

    theirs, ids = (torch.cat(parts) for parts in zip(*tops, strict=True))
    ours = torch.cat([reply_logits(student, sample) for sample in samples]).softmax(1).gather(1, ids)
    wanted = kl(*(torch.cat([x, 1 - x.sum(1, True)], 1).log() for x in (theirs, ours)))
    assert run.steps[0]["distill_loss"] == pytest.approx(wanted.item(), rel=1e-5)
    assert oracle.evaluate(load_adapter(model, tmp_path / "out"), samples) < oracle.evaluate(student, samples)
