"""The lines and the figures of `megamm predict`, resuming, and what it refuses."""

import codecs
import json
import shutil

import jiwer
import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from megamm.commands.predict import output as output_module
from megamm.errors import UserError
from megamm.replies.engine import Engine
from tests.support.conversations import MIXED, chat, noise_image, write_conversations, write_rows
from tests.support.launch import words
from tests.support.predicting import predict, predict_on_ranks
from tests.support.replies import assert_plain_replies, read_lines, with_many_ends


@pytest.fixture(scope="module")
def done(tiny, tmp_path_factory):
    """A model, its rows, and its whole output."""
    folder = tmp_path_factory.mktemp("done")
    model = with_many_ends(tiny("llava"), folder / "model")
    predict(model, rows := write_conversations(folder / "rows.jsonl", MIXED[:6]), folder / "out.jsonl")
    return model, rows, folder / "out.jsonl"


def refused(capsys, message, *flags):
    with pytest.raises(SystemExit) as ending:
        predict(*flags)
    assert message in capsys.readouterr().err + str(ending.value)


def test_lines_are_plain_generates_in_the_sets_order(done):
    model, rows, output = done
    assert_plain_replies(output, model, rows)
    references = [row["messages"][-1]["content"][0]["text"] for row in read_lines(rows)]
    assert [line["reference"] for line in read_lines(output)] == references


def test_figures_are_by_source_and_leave_out_rows_without_a_reference(done, tmp_path, capsys):
    model, rows, output = done
    lines = read_lines(output)
    asked = read_lines(rows)[1]["messages"][0]["content"][0]["text"]
    table = [{"q": asked, "answers": ["no", lines[1]["prediction"]]}, {"q": asked}, {"q": asked, "answers": ["no"]}]
    table.append({"q": asked, "answers": []})
    other = write_rows(tmp_path / "other.jsonl", table)
    flags = ("--data-path", rows, other, """--data-columns '{"question": "q"}' --json""")
    predict(model, rows, tmp_path / "out.jsonl", *flags, "--eval-generate cer exact-match")
    figures, found = json.loads(capsys.readouterr().out), read_lines(tmp_path / "out.jsonl")
    references, replies = ([line[name].strip() for line in lines] for name in ("reference", "prediction"))
    assert figures["cer/rows.jsonl"] == pytest.approx(jiwer.cer(references, replies))
    assert figures["cer"] == pytest.approx(jiwer.cer([*references, "no", "no"], replies + [replies[1]] * 2))
    assert (figures["exact_match/other.jsonl"], figures["rows"], figures["without_reference"]) == (0.5, 10, 2)
    assert (found[7]["prediction"], found[7]["reference"], found[7]["scores"]) == (lines[1]["prediction"], None, {})


def test_a_prompt_a_pair_and_a_share_of_a_split_are_read_as_in_training(done, tmp_path, capsys):
    model, image = done[0], noise_image(tmp_path / "a.png", (40, 40)).name
    pair = {"prompt": "what is", "chosen": "a cat", "rejected": "a dog", "images": [image]}
    cases = [([chat("what is", "a cat", image)], ""), ([{"image": image}], "--prompt 'what is'")]
    cases += [([pair], "--task preference"), ([{"text": "trains"}, chat("what is", "a cat", image)], "--split 1,1")]
    found = []
    for number, (rows, flags) in enumerate(cases):
        predict(model, write_rows(tmp_path / f"{number}.jsonl", rows), tmp_path / f"out{number}.jsonl", flags)
        found += read_lines(tmp_path / f"out{number}.jsonl")
    (folder := tmp_path / "set").mkdir()
    for name, answer in (("train", "a dog"), ("test", "a cat")):
        write_rows(folder / f"{name}.jsonl", [chat("what is", answer, tmp_path / image)])
    predict(model, folder, tmp_path / "test.jsonl", "--subset test")
    found += read_lines(tmp_path / "test.jsonl")
    assert [line["reference"] for line in found] == ["a cat", None, "a cat", "a cat", "a cat"]
    assert not list(tmp_path.glob(".*"))
    assert len({line["prediction"] for line in found}) == 1
    assert "For held-out rows" not in capsys.readouterr().err
    predict(model, folder, tmp_path / "train.jsonl")
    assert "For held-out rows, add --subset test\n" in capsys.readouterr().err


def test_a_file_that_was_cut_anywhere_resumes_to_the_same_bytes_and_keeps_its_lines(done, tmp_path, monkeypatch):
    model, rows, output = done
    whole, cut, asked = output.read_bytes(), tmp_path / "cut.jsonl", []
    generate = Engine.generate

    def noting(engine, prompts, *others):
        return generate(engine, (asked.append(prompt.key) or prompt for prompt in prompts), *others)

    monkeypatch.setattr(Engine, "generate", noting)
    for size in (5, whole.index(b"\n") - 1, whole.index(b"\n", len(whole) // 2) + 20, len(whole)):
        cut.write_bytes(whole[:size])
        asked.clear()
        predict(model, rows, cut)
        assert (cut.read_bytes(), asked) == (whole, list(range(whole[:size].count(b"\n"), 6)))


def test_a_file_that_an_editor_has_saved_is_read_and_a_damaged_line_is_named(done, tmp_path):
    whole, file = done[2].read_bytes(), tmp_path / "file.jsonl"
    file.write_bytes(codecs.BOM_UTF8 + whole.replace(b"\n", b"\r\n\r\n").rstrip())
    assert output_module.read_lines("--compare", file) == read_lines(done[2])
    file.write_bytes(whole.replace(b"\n", b"\n{\n", 1))
    with pytest.raises(UserError, match="is damaged at line 2"):
        output_module.read_lines("--compare", file)


def test_a_bad_row_ends_all_ranks_and_once_it_is_mended_more_ranks_go_on(done, tmp_path):
    model, rows = done[0], write_conversations(tmp_path / "rows.jsonl", MIXED[:6])
    predict(model, rows, output := tmp_path / "out.jsonl", "--max-samples 2")
    (tmp_path / "rows-4-0.png").rename(tmp_path / "gone.png")
    predict_on_ranks(2, model, rows, output).refused("rows.jsonl, line 5", "--on-bad-sample skip")
    (tmp_path / "gone.png").rename(tmp_path / "rows-4-0.png")
    predict_on_ranks(2, shutil.copytree(model, tmp_path / "moved"), rows, output, "--num-workers 1").succeeded()
    assert_plain_replies(output, model, rows)


def test_skipped_rows_are_tried_again_and_no_other_is(done, tmp_path, capsys):
    model, rows = done[0], write_conversations(tmp_path / "rows.jsonl", MIXED[:6])
    output, skips = tmp_path / "out.jsonl", "--on-bad-sample skip --on-long-sample skip"
    (tmp_path / "rows-2-0.png").rename(tmp_path / "gone.png")
    predict(model, rows, output, skips, "--seq-length 30 --max-samples 5")
    assert ["skipped" in line for line in read_lines(output)] == [True, False, True, True, True]
    write_rows(output, [line if "skipped" in line else line | {"prediction": "kept"} for line in read_lines(output)])
    refused(capsys, "--on-bad-sample skip", model, rows, output)
    (tmp_path / "gone.png").rename(tmp_path / "rows-2-0.png")
    predict(model, rows, output, "--json")
    found, wanted = read_lines(output), [line["prediction"] for line in read_lines(done[2])]
    assert [line["prediction"] for line in found] == [wanted[0], "kept", *wanted[2:]]
    assert found[0]["settings"] == read_lines(done[2])[0]["settings"]
    figures = json.loads(capsys.readouterr().out)
    texts = ([line[name].strip() for line in found] for name in ("reference", "prediction"))
    assert (figures["skipped"], figures["cer"]) == (0, pytest.approx(jiwer.cer(*texts)))


def test_other_metrics_rescore_the_lines_without_generating(done, tmp_path, monkeypatch):
    model, rows, output = done
    monkeypatch.delattr(Engine, "generate")
    predict(model, rows, copy := shutil.copy(output, tmp_path), "--eval-generate tests.support.replies:longer")
    for line in read_lines(copy):
        assert line["scores"] == {"longer": len(line["prediction"]) > len(line["reference"])}


def test_other_weights_rows_media_or_flags_are_never_mixed_in(done, tmp_path, capsys):
    model, rows, output = done
    start = b"".join(output.read_bytes().splitlines(keepends=True)[:3])
    (copy := tmp_path / "out.jsonl").write_bytes(start)
    other = shutil.copytree(model, tmp_path / "model")
    tensors = load_file(file := min(other.glob("*.safetensors")))
    max(tensors.values(), key=lambda tensor: tensor.numel()).view(-1)[-1] += 1
    save_file(tensors, file, metadata={"format": "pt"})
    refused(capsys, "the digest of --hf-model was", other, rows, copy)
    refused(capsys, "--eval-max-new-tokens was 14, and is now 3", model, rows, copy, "--eval-max-new-tokens 3")
    refused(capsys, "--processor-kwargs was", model, rows, copy, """--processor-kwargs '{"do_normalize": false}'""")
    refused(capsys, "has 3 rows, and this command reads 2", model, rows, copy, "--max-samples 2")
    moved = write_conversations(tmp_path / "rows.jsonl", MIXED[:6])
    noise_image(tmp_path / "rows-2-0.png", (50, 50))
    refused(capsys, "its line 3 is not of", model, moved, copy)
    assert copy.read_bytes() == start


@pytest.mark.parametrize("content", ['{"messages": []}\n', '{"prediction": "a"}', '{"prediction": 1}\r{}', "notes"])
def test_a_file_of_anothers_is_left_alone(done, tmp_path, capsys, content):
    (file := tmp_path / "file.html").write_text(content)
    refused(capsys, "did not write", *done[:2], file)
    refused(capsys, "holds something else", *done[:2], tmp_path / "out.jsonl", "--html", file)
    assert file.read_bytes() == content.encode()


def test_a_second_job_is_kept_out(done, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(output_module, "_PATIENCE_SECONDS", 0)
    with FileLock(tmp_path / ".out.jsonl.lock"):
        refused(capsys, "in use by another job", *done[:2], tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seq-length 5", "rows.jsonl, line 1: has a prompt of more than 5 tokens"),
        ("--seq-length 5 --on-long-sample skip", "all 6 rows were skipped"),
        ("--ckpt-step 3", "--ckpt-step needs a Megatron checkpoint"),
        ("--eval-generate bleu", "bleu is no metric"),
        ("--tensor-model-parallel-size 2", "does not divide the 1 rank"),
        ("--context-parallel-size 2", "--context-parallel-size"),
        ("--subset test", "--data-path has no test rows"),
        ("--compare a.jsonl", "--compare needs --html"),
    ],
)
def test_refusals(done, tmp_path, capsys, flags, message):
    refused(capsys, message, *done[:2], tmp_path / "out.jsonl", *words(flags))
