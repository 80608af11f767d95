"""What `--eval-generate` reports and writes, what it leaves alone, and what it refuses."""

import jiwer
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megamm import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.training.evaluation.predictions import check_replaceable
from megamm.training.setup.recipe import read_recipe
from tests.support.conversations import write_conversations, write_rows
from tests.support.launch import train, words
from tests.support.layouts import FSDP, pp
from tests.support.replies import GENERATING, assert_plain_replies, longer, read_lines, with_many_ends
from tests.support.trackers import main_offline, wandb_runs

BASE = "--seq-length 140 --global-batch-size 2 --train-iters 2 --num-workers 0 --lr 1e-3"


def test_figures_follow_from_the_file_and_training_is_as_without_them(tmp_path, tiny, data):
    model = with_many_ends(tiny("llava", attention_dropout=0.3), tmp_path / "model")
    first = write_conversations(tmp_path / "first.jsonl", (1, 0, 2))
    rows = [{"question": "what", "answers": ["a cat", ""]}, {"text": "a red dog"}, {"question": "is", "answer": "a"}]
    second, file = write_rows(tmp_path / "second.jsonl", rows), tmp_path / "out/replies.jsonl"
    flags = ("--hf-model", model, BASE, FSDP, "--train-data-path", data, "--valid-data-path", first, second)
    flags += ("--test-data-path", first, "--eval-interval 1")
    scoring = (
        f"--eval-generate cer wer iou tests.support.replies:longer --eval-max-new-tokens 6 --eval-predictions {file}"
    )
    trackers = f"--tensorboard-dir {tmp_path}/board --wandb-project tests --wandb-save-dir {tmp_path}/wandb "
    trackers += f"--swanlab-project tests --swanlab-save-dir {tmp_path}/swanlab --num-workers 1"
    without = train(tmp_path, *flags, ranks=2, reuse=True).succeeded()
    run = train(tmp_path, *flags, scoring, trackers, ranks=2, main=main_offline, home=tmp_path).succeeded()

    for line, other in zip(run.lines, without.lines, strict=True):
        assert all(line[key] == other[key] for key in other if "loss" in key or "grad_norm" in key)
    lines, (*_, valid, test) = read_lines(file), run.lines
    replies = [row["messages"][-1]["content"][0]["text"] for row in read_lines(first)]
    assert [line["reference"] for line in lines] == [*replies, "a cat", "a"]
    assert "leaves out 1 of 6 valid rows" in run.outputs[0] and "has failed" not in run.outputs[1]
    for suffix, part in (("", lines), ("/first.jsonl", lines[:3]), ("/second.jsonl", lines[3:])):
        references, predictions = ([line[key] for line in part] for key in ("reference", "prediction"))
        assert valid[f"valid_cer{suffix}"] == pytest.approx(jiwer.cer(references, predictions))
        assert valid[f"valid_wer{suffix}"] == pytest.approx(jiwer.wer(references, predictions))
        assert valid[f"valid_longer{suffix}"] == pytest.approx(sum(map(longer, predictions, references)) / len(part))
        assert valid[f"valid_iou{suffix}"] is None
    assert valid["valid_unended_replies"] == pytest.approx(sum(not line["ended"] for line in lines) / 5)
    assert test["test_cer"] == valid["valid_cer/first.jsonl"]
    assert read_lines(file.with_name("replies.test.jsonl")) == lines[:3]

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert b"    reference: a cat" in board.Tensors("valid_predictions/text_summary")[-1].tensor_proto.string_val[0]
    assert [event.step for event in board.Scalars("valid_cer")] == [1, 2]
    ((_, logged, _),) = wandb_runs(tmp_path / "wandb")
    assert sum("valid_predictions" in line for line in logged) == 2
    assert any(b"a cat" in path.read_bytes() for path in (tmp_path / "swanlab").rglob("*.txt"))


def test_a_streamed_set_gets_the_same_replies_and_a_source_in_which_no_row_counts_has_no_weight(tmp_path, tiny):
    model, file = with_many_ends(tiny("llava"), tmp_path / "model"), tmp_path / "replies.jsonl"
    rows = write_conversations(tmp_path / "rows.jsonl", (1, 0, 2, 0, 0, 1, 0))
    broken = write_conversations(tmp_path / "broken.jsonl", (1,))
    image = tmp_path / "broken-0-0.png"
    image.write_bytes(image.read_bytes()[:100])  # Only decoding shows that.
    flags = ("--hf-model", model, GENERATING, pp(2), "--skip-train --valid-data-path", 1, rows, 3, broken)
    flags += ("--streaming --streaming-buffer-rows 2 --on-bad-sample skip --max-skipped-fraction 1 --num-workers 1",)
    flags += ("--global-batch-size 2 --eval-generate cer --eval-predictions", file)
    (line,) = train(tmp_path, *flags, ranks=4).succeeded().lines
    assert_plain_replies(file, model, rows)
    assert [one["row"] for one in read_lines(file)] == [f"{rows}, line {number}" for number in range(1, 8)]
    for name in ("valid_loss", "valid_cer"):
        assert line[f"{name}/broken.jsonl"] is None and line[name] == pytest.approx(line[f"{name}/rows.jsonl"])
        assert line[name] > 0


def test_a_run_with_no_held_out_rows_is_refused(tmp_path, tiny, data):
    run = train(tmp_path, "--hf-model", tiny("llava"), BASE, "--train-data-path", data, "--eval-generate cer")
    run.refused("--eval-generate needs held-out data")


@pytest.mark.parametrize(
    ("flags", "settings", "phrase"),
    [
        ("--task classification --num-labels 2", {}, "--task classification trains none"),
        ("--eval-iters 0", {}, "scores nothing"),
        ("--own-forward", {}, "own `forward`"),
        ("", {"min_new_tokens": 3}, "does not apply `min_new_tokens`"),
        ("", {"bad_words_ids": [[10**6]]}, "`bad_words_ids`"),
    ],
)
def test_what_cannot_generate_is_refused_at_start_up(tmp_path, tiny, flags, settings, phrase):
    model = with_many_ends(tiny("llama"), tmp_path / "model", **settings)
    config = parse_flags(words("--hf-model", model, BASE, "--data-path rows --eval-generate cer", flags))
    with pytest.raises(UserError, match=f"(?s)--eval-generate.*{phrase}|{phrase}.*--eval-generate"):
        check_flags(config)
        read_recipe(config)


def test_predictions_never_replace_another_file(tmp_path, data):
    config = parse_flags(words(BASE, "--metrics-file", tmp_path / "metrics.jsonl"))
    check_replaceable(write_rows(tmp_path / "earlier.jsonl", [{"prediction": "a"}]), config)
    for path in (data, tmp_path, tmp_path / "metrics.jsonl"):
        with pytest.raises(UserError, match="holds something else"):
            check_replaceable(path, config)
