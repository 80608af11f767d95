"""--data-columns, --prompt and --ignore-columns, wherever data is read."""

import json
from types import SimpleNamespace

import pytest
from transformers import AutoProcessor

from megamm.commands.label import command as label
from megamm.config import Config
from megamm.data.sources.formats.columns import Columns
from megamm.errors import UserError
from megamm.training.setup.changes import keeps_position
from tests.support import oracle
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import command, train, words

COLUMNS = """--data-columns '{"image": "scan", "answer": "a"}' --prompt what"""


@pytest.fixture
def rows(tmp_path):
    noise_image(tmp_path / "a.png", (56, 56))
    return write_rows(
        tmp_path / "rows.jsonl", [{"scan": "a.png", "a": "a cat", "score": n, "lang": "x"} for n in range(4)]
    )


def test_a_run_reads_the_columns_and_gives_one_notice_for_each_other(tmp_path, tiny, rows):
    data = f"--train-data-path {rows} --valid-data-path {rows} --ignore-columns lang"
    run = train(
        tmp_path, f"--hf-model {tiny('qwen2_5_vl')} --train-iters 1 --lr 1e-4 --seq-length 99", data, COLUMNS
    ).succeeded()
    assert run.outputs[0].count("notice: `score` is not read") == 1
    assert "`lang`" not in run.outputs[0]
    processor = AutoProcessor.from_pretrained(tiny("qwen2_5_vl"))
    wanted = oracle.encode(processor, chat("what", "a cat", tmp_path / "a.png")["messages"])
    assert run.steps[0]["tokens_per_sample"] == wanted["input_ids"].numel()


def test_inspect_has_a_line_for_each_unread_column(tmp_path, tiny, rows):
    flags = f"--hf-model {tiny('qwen2_5_vl')} --seq-length 99 --train-data-path {rows} --num-workers 0"
    (output,) = command(tmp_path, "inspect", flags, COLUMNS, "--output", tmp_path / "a.html").succeeded().outputs
    for shown in (output, (tmp_path / "a.html").read_text()):
        assert shown.count("`score` is not read") == shown.count("`lang` is not read") == 1
    assert "0 bad" in output


def test_a_teacher_is_asked_about_bare_media_with_the_prompt(tmp_path, tiny, rows, capsys):
    bare = write_rows(tmp_path / "bare.jsonl", [{"scan": "a.png", "score": 1}] * 2)
    job = words("--teacher-model", tiny("llava"), "--data-path", bare, "--output", tmp_path / "out")
    job += words("--generate --max-new-tokens 2", """--data-columns '{"image": "scan"}'""")
    label.run([*job, "--prompt", "what"])
    assert capsys.readouterr().err.count("notice: `score` is not read") == 1
    question, _ = json.loads((tmp_path / "out/replies.jsonl").read_text().splitlines()[0])["messages"]
    assert question["content"] == [
        {"type": "image", "image": str(tmp_path / "a.png")},
        {"type": "text", "text": "what"},
    ]
    with pytest.raises(UserError, match="--prompt was what, and is now why"):
        label.run([*job, "--prompt", "why"])


def resumes(saved, now):
    """`saved` is None for a checkpoint from before the flags."""
    data = {"sources": []} | ({} if saved is None else {"columns": saved.describe()})
    checkpoint = SimpleNamespace(manifest={"data": data}, folder="ck", iteration=1)
    described = {"sources": [], "streaming": False, "columns": now.describe()}
    return keeps_position(Config().with_values(on_changed_data="error"), described, checkpoint)


def test_a_resume_compares_the_flags():
    assert resumes(Columns(prompt="a", ignored=("x", "y")), Columns(prompt="a", ignored=("Y", "x")))
    assert resumes(None, Columns()) and resumes(None, Columns(ignored=("x",)))
    with pytest.raises(UserError, match="--prompt was a and is None"):
        resumes(Columns(prompt="a"), Columns())
    with pytest.raises(UserError, match="--data-columns is new"):
        resumes(None, Columns({"image": "scan"}))
