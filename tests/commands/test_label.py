import functools
import io
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import lmdb
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, GenerationConfig

from megamm.checkpoint import lock
from megamm.commands.label import command, job, output
from megamm.commands.label.teacher import LocalTeacher
from megamm.errors import BadSample, UserError
from tests.support.conversations import TEXT_ONLY, chat, noise_image, write_conversations, write_rows
from tests.support.launch import launch, words
from tests.support.teachers import Student, assert_top_k_equals_hf, greedy_replies, replies_in, rows_of


def label(*flags):
    command.run(words(*flags))


def flags_for(model, data, out):
    return words("--teacher-model", model, "--data-path", data, "--output", out)


def on_a_rank(flags, folder):
    from megamm.commands.main import main

    main(["label", *flags])


@pytest.fixture(scope="module")
def talker(tiny, tmp_path_factory):
    """Its replies end at different lengths, and it has the repetition penalty of the published Qwen models."""
    folder = Path(shutil.copytree(tiny("qwen2_5_vl"), tmp_path_factory.mktemp("talker"), dirs_exist_ok=True))
    config = GenerationConfig.from_pretrained(folder)
    config.repetition_penalty, config.eos_token_id = 1.5, [config.eos_token_id, 1]
    config.sequence_bias = [[[1], 1.5]]  # transformers 5.17 takes no bias for token 0
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl_moe", "hunyuan_vl"])
def test_top_k_equals_plain_hf(tiny, data, tmp_path, name):
    label(*flags_for(tiny(name), data, tmp_path), "--top-k 5 --kd-temperature 2 --micro-batch-size 3")
    assert_top_k_equals_hf(tiny(name), data, tmp_path, 5, 2.0)


def test_greedy_replies_equal_plain_hf_and_are_scored_as_training_reads_them(talker, data, tmp_path):
    label(*flags_for(talker, data, tmp_path), "--generate --top-k 4 --max-new-tokens 8 --micro-batch-size 2")
    wanted = greedy_replies(talker, data, 8)
    assert replies_in(tmp_path / "replies.jsonl") == wanted
    assert 0 < json.loads((tmp_path / "label.json").read_text())["unended"] < len(wanted)
    assert_top_k_equals_hf(talker, tmp_path / "replies.jsonl", tmp_path, 4)


def test_prompts_of_other_formats_are_answered_and_their_media_still_resolves(tiny, tmp_path, monkeypatch):
    (tmp_path / "media").mkdir()
    content = noise_image(tmp_path / "media/a.png", (40, 50)).read_bytes()
    with lmdb.open(str(tmp_path / "db")) as database, database.begin(write=True) as transaction:
        transaction.put(b"00000007", content)
    rows = [
        {"conversations": [{"from": "human", "value": "<image>\nwhat is"}], "image": "a.png"},
        {"question": "what is", "image_id": 7},
        {"instruction": "what is", "images": ["a.png"]},
        [*chat("what is", "old", "a.png")["messages"], {"role": "assistant", "content": "older"}],
    ]
    monkeypatch.chdir(tmp_path)
    flags = flags_for(tiny("smolvlm"), write_rows(tmp_path / "prompts.jsonl", rows), "out")
    label(*flags, "--generate --max-new-tokens 4 --media-root media --lmdb-path db")
    monkeypatch.chdir(tmp_path / "db")
    (wanted,) = greedy_replies(
        tiny("smolvlm"), write_rows(tmp_path / "media/one.jsonl", [chat("what is", "", "a.png")]), 4
    )
    assert replies_in(tmp_path / "out/replies.jsonl") == [wanted.removeprefix(" ")] * 4
    student = Student(tiny("smolvlm"), tmp_path / "out/replies.jsonl")
    for row in range(4):
        assert [turn.role for turn in student.dataset[row].turns] == ["user", "assistant"]
        assert student.encoder.media.tower_inputs(*student.dataset[row].media)["pixel_values"].any()


def test_sampling_follows_the_seed_and_not_the_batch(tiny, tmp_path):
    data = write_rows(tmp_path / "same.jsonl", [chat("what is", "")] * 3)

    def replies(name, flags):
        label(*flags_for(tiny("llava"), data, tmp_path / name), "--generate --max-new-tokens 5 --temperature", flags)
        return replies_in(tmp_path / name / "replies.jsonl")

    first = replies("first", "1")
    assert len(set(first)) == 3
    assert replies("alone", "1 --micro-batch-size 1") == first != replies("seed", "1 --seed 2")
    assert replies("scored", "1 --top-k 2") == first  # through transformers' `generate`, and not the engine
    greedy = [reply.removeprefix(" ") for reply in greedy_replies(tiny("llava"), data, 5)]
    assert replies("k", "1 --sample-top-k 1") == replies("p", "1 --top-p 1e-6") == replies("cold", "1e-5") == greedy


def test_special_tokens_stay_in_a_reply_but_for_its_end_and_those_of_media(tiny, tmp_path, capsys):
    folder = tiny("llava")
    processor = AutoProcessor.from_pretrained(folder)
    (word,) = processor.tokenizer.encode(" cat", add_special_tokens=False)
    opening, image, closing = processor.tokenizer.convert_tokens_to_ids(["<s>", processor.image_token, "<pad>"])
    script = [opening, word, image, closing, processor.tokenizer.eos_token_id]
    data = write_rows(tmp_path / "data.jsonl", [chat("where", "")])
    with mock.patch.object(LocalTeacher, "_generate", return_value=[script]):
        label(*flags_for(folder, data, tmp_path / "out"), "--generate --top-k 2")
    assert replies_in(tmp_path / "out/replies.jsonl") == ["<s> cat<pad>"]
    assert f"notice: the teacher wrote {processor.image_token}" in capsys.readouterr().err
    assert_top_k_equals_hf(folder, tmp_path / "out/replies.jsonl", tmp_path / "out", 2)


def test_bf16_is_close_but_not_equal(tiny, data, tmp_path):
    label(*flags_for(tiny("qwen2_5_vl"), data, tmp_path), "--top-k 3 --bf16")
    assert_top_k_equals_hf(tiny("qwen2_5_vl"), data, tmp_path, 3, tolerance=2e-2)
    with pytest.raises(AssertionError):
        assert_top_k_equals_hf(tiny("qwen2_5_vl"), data, tmp_path, 3)


def holding_a_share(flags, folder):
    def load(*arguments, original=job.load_model):
        model = original(*arguments)
        layers = list(model.model.language_model.layers.parameters())
        print("holds", round(sum(p.to_local().numel() for p in layers) / sum(p.numel() for p in layers), 1))
        return model

    job.load_model = load
    on_a_rank(flags, folder)


def test_a_sharded_teacher_equals_plain_hf_though_ranks_differ_in_rows_and_media(talker, tmp_path):
    data = write_conversations(tmp_path / "data.jsonl", [1, 0, 2, 0, 0, 0, 1, 0, 1])  # The last round has one row.
    flags = [*flags_for(talker, data, tmp_path / "out"), "--generate", "--shard-teacher"]
    flags += words("--top-k 4 --max-new-tokens 8 --micro-batch-size 1")
    outcome = launch(functools.partial(holding_a_share, flags), tmp_path, ranks=2).succeeded()
    assert all("holds 0.5" in text for text in outcome.outputs)
    assert replies_in(tmp_path / "out/replies.jsonl") == greedy_replies(talker, data, 8)
    assert_top_k_equals_hf(talker, tmp_path / "out/replies.jsonl", tmp_path / "out", 4)


def killed_while_saving(flags, folder):
    def save_state(self, original=output.Output._save_state):
        if self.state.rows > 4:  # The second part is on disk, and not yet counted.
            os.kill(os.getpid(), signal.SIGKILL)
        original(self)

    output.Output._save_state, output._SECONDS_AT_RISK = save_state, 0
    on_a_rank(flags, folder)


def test_a_killed_run_resumes_on_more_ranks_and_keeps_what_it_had(talker, data, tmp_path):
    out = tmp_path / "out"
    flags = [*flags_for(talker, data, out), *words("--generate --top-k 4 --max-new-tokens 3 --micro-batch-size 1")]
    assert launch(functools.partial(killed_while_saving, flags), tmp_path).codes == [-signal.SIGKILL]
    with pytest.raises(UserError, match="the same command resumes"):
        Student(talker, data).open(out)
    with pytest.raises(UserError, match="other settings: --top-k was 4, and is now 5"):
        label(*flags, "--top-k 5")
    first = min(out.glob("logits-*"))
    written = first.stat().st_mtime_ns
    assert "4/12" in launch(functools.partial(on_a_rank, flags), tmp_path, ranks=2).succeeded().outputs[0]
    assert first.stat().st_mtime_ns == written
    assert replies_in(out / "replies.jsonl") == greedy_replies(talker, data, 3)
    assert_top_k_equals_hf(talker, out / "replies.jsonl", out, 4)


def test_a_bad_row_stops_every_rank_or_is_skipped_and_listed(tiny, tmp_path):
    Image.effect_noise((64, 64), 50).save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "half.jpg").write_bytes(whole.getvalue()[:1000])
    rows = [chat("a", "cat"), chat("a", "dog", "half.jpg"), chat("a " * 200, "tree"), chat("a", "house")]
    model, data = tiny("llava"), write_rows(tmp_path / "data.jsonl", rows)
    flags = flags_for(model, data, tmp_path / "out")
    sharded = functools.partial(on_a_rank, [*flags, "--shard-teacher"])
    launch(sharded, tmp_path, ranks=2).refused("data.jsonl, line 2", "--on-bad-sample skip")
    with pytest.raises(UserError, match=r"line 3: has \d+ tokens.*--on-long-sample skip\.$"):
        label(*flags, "--on-bad-sample skip --seq-length 100")
    label(*flags, "--on-bad-sample skip --seq-length 100 --on-long-sample skip")
    assert [row["row"][-6:] for row in rows_of(tmp_path / "out/skipped-samples.jsonl")] == ["line 2", "line 3"]
    student = Student(model, data)
    logits = student.open(tmp_path / "out")
    logits.check_rows()
    assert student.lookup(logits, 3).ids.shape == torch.Size([len(student.targets(3)), 64])
    for row in (1, 2):
        with pytest.raises(BadSample, match="was skipped"):
            student.lookup(logits, row)


def test_a_second_job_is_kept_out_of_the_folder(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0)
    with lock.sole_writer(tmp_path, print), pytest.raises(UserError, match=r"--output .* is in use by another job"):
        label(*flags_for(tiny("llava"), data, tmp_path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--top-k 0", "must be above 0"),
        ("--max-new-tokens 5", "--max-new-tokens needs --generate"),
        ("--generate --top-p 0.9", "--top-p needs .* --temperature"),
        ("--generate --kd-temperature 2", "--kd-temperature needs --top-k"),
        ("--retries 2", "--retries needs --teacher-url"),
        ("--shard-teacher", "needs several ranks"),
        ("--lr 1", "unrecognized arguments: --lr"),
        ("", "holds something that `megamm label` did not write"),
    ],
)
def test_refusals(tiny, data, tmp_path, flags, message):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=message):
        label(*flags_for(tiny("llava"), data, tmp_path), flags)


def test_the_top_k_of_a_teacher_that_caps_its_logits_and_scores_equals_plain_hf(tiny, tmp_path):
    text = write_conversations(tmp_path / "text.jsonl", TEXT_ONLY)
    label(*flags_for(tiny("gemma2"), text, tmp_path / "out"), "--top-k 5 --micro-batch-size 3")
    assert_top_k_equals_hf(tiny("gemma2"), text, tmp_path / "out", 5)
