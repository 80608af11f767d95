"""What earlier releases wrote still gives the numbers with which they themselves went on from it."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoProcessor

import pretrain_draft
import pretrain_vlm
from megamm.checkpoint.manifest import file_checksum, read_manifest, write_manifest
from megamm.checkpoint.series import Series
from megamm.commands import export as export_command
from megamm.commands.label import command as label_command
from megamm.config.model import JOB_TARGETS
from tests.support.launch import command, train, words
from tests.support.layouts import SP, pp, tp
from tests.support.tensors import assert_identical

SCRIPTS = {"pretrain_vlm": pretrain_vlm, "pretrain_draft": pretrain_draft}
TOLERANCES = {"lr": 1e-9, "loss": 1e-5, "grad_norm": 1e-4}  # Every other field is a count.
RELEASES = ["0.1.0"]


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    """A copy, so that no fault can change the originals."""
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored")


def read_json(path):
    return json.loads(path.read_text())


def inputs(stored):
    return "--hf-model", stored / "model", "--train-data-path", stored / "data/rows.jsonl"


def assert_same_steps(run, expected):
    assert expected
    for line, step in zip(run.succeeded().steps, expected, strict=True):
        for field, value in step.items():
            wanted = pytest.approx(value, rel=TOLERANCES[field]) if field in TOLERANCES else value
            assert line[field] == wanted, f"{field} of step {step['iteration']}"


def assert_resumes(parent, stored, kind, layout="", ranks=None):
    expected = read_json(stored / "expected.json")[kind]
    flags = (*inputs(stored), expected["flags"], layout, "--load", stored / kind)
    run = train(parent, *flags, ranks=ranks or expected["ranks"], main=SCRIPTS[expected["script"]].main)
    assert_same_steps(run, expected["steps"])


@pytest.mark.parametrize("kind", ["full", "lora", "draft"])
def test_a_checkpoint_resumes_to_the_same_steps(tmp_path, stored, kind):
    assert_resumes(tmp_path, stored, kind)


@pytest.mark.parametrize(("kind", "layout"), [("full", f"{tp(2)} {SP}"), ("lora", pp(2))], ids=["full-tp2", "lora-pp2"])
def test_a_checkpoint_resumes_to_the_same_steps_in_another_layout(tmp_path, stored, kind, layout):
    assert_resumes(tmp_path, stored, kind, layout, ranks=2)


@pytest.mark.parametrize(
    ("kind", "config"), [("full", "config.json"), ("lora", "adapter_config.json"), ("draft", "config.json")]
)
def test_a_checkpoint_exports_the_same_model(tmp_path, stored, kind, config):
    earlier, export = stored / "exports" / kind, tmp_path / "export"
    command(tmp_path, "export --load", stored / kind, "--output", export).succeeded()
    assert_identical(export, earlier)
    assert {path.name for path in export.iterdir()} >= {path.name for path in earlier.iterdir()}
    settings = read_json(earlier / config)
    settings.pop("transformers_version", None)
    assert read_json(export / config).items() >= settings.items()


def test_an_export_gets_back_the_files_of_the_source(tmp_path, stored):
    source, export = stored / "model", tmp_path / "export"
    (source / "merges.txt").write_text("#version: 0.2\n")
    export_command.run(words("--load", stored / "full", "--hf-model", source, "--output", export))
    for name in ("merges.txt", "tokenizer.json", "tokenizer_config.json"):
        assert (export / name).read_bytes() == (source / name).read_bytes()
    earlier, now = (AutoProcessor.from_pretrained(folder) for folder in (stored / "exports/full", export))
    assert (now.to_dict(), now.chat_template) == (earlier.to_dict(), earlier.chat_template)


def test_without_its_source_an_export_is_in_the_layout_of_older_readers_too(tmp_path, stored, capsys):
    export = tmp_path / "export"
    export_command.run(words("--load", stored / "full", "--output", export))
    assert "--hf-model SOURCE restores them" in capsys.readouterr().out
    assert read_json(export / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    section = read_json(export / "processor_config.json")["image_processor"]
    assert read_json(export / "preprocessor_config.json").items() >= section.items()
    earlier, now = (AutoProcessor.from_pretrained(folder) for folder in (stored / "exports/full", export))
    assert (now.to_dict(), now.tokenizer.get_vocab()) == (earlier.to_dict(), earlier.tokenizer.get_vocab())


def test_an_export_of_a_run_with_its_own_template_stops_at_the_end_of_its_turns(tmp_path, stored):
    """The stored run is edited into one whose template ends a turn with another token than the model's own end."""
    folder, export = stored / "full/iter_0000002", tmp_path / "export"
    tokenizer, fields = AutoProcessor.from_pretrained(folder / "hf").tokenizer, read_manifest(folder)
    template = folder / "hf/chat_template.jinja"
    template.write_text(template.read_text().replace(tokenizer.eos_token, tokenizer.pad_token))
    fields["files"]["hf/chat_template.jinja"] = file_checksum(template)
    write_manifest(folder, fields | {"flags": [*fields["flags"], "--chat-template", "own.jinja"]})
    export_command.run(words("--load", folder, "--output", export))
    stops = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    assert read_json(export / "generation_config.json")["eos_token_id"] == stops
    assert read_json(export / "config.json")["text_config"]["eos_token_id"] == stops


def test_an_export_replaces_all_the_files_of_an_earlier_one(tmp_path, stored):
    export = stored / "exports/lora"
    command(tmp_path, "export --load", stored / "full", "--output", export).succeeded()
    assert not list(export.glob("adapter_*"))
    assert_identical(export, stored / "exports/full")


def test_teacher_logits_distil_to_the_same_steps_and_list_the_same_skipped_row(tmp_path, stored):
    expected, skipped = read_json(stored / "expected.json")["logits"], tmp_path / "skipped.jsonl"
    flags = (*inputs(stored), expected["flags"], "--teacher-logits", stored / "logits", "--skipped-file", skipped)
    assert_same_steps(train(tmp_path, *flags), expected["steps"])
    earlier, now = read_json(stored / "skipped-samples.jsonl"), read_json(skipped)
    assert now.keys() >= earlier.keys()
    assert now["row"] == f"{stored}/{earlier['row']}"
    assert all(now[field] == earlier[field] for field in ("version", "set", "action"))


def test_the_best_checkpoint_is_still_known(stored):
    best = read_json(stored / "full/best_checkpoint.json")
    assert Series(stored / "full").best() == (best["iteration"], best["valid_loss"])


def test_an_adapter_keeps_its_targets_under_those_that_an_easydistill_job_implies(tmp_path, stored):
    assert_resumes(tmp_path, stored, "lora", f"--lora-targets '{JOB_TARGETS}'")


def test_unfinished_labelling_resumes_and_keeps_its_replies(stored, capsys):
    out = stored / "unfinished"
    earlier = "".join(path.read_text() for path in sorted(out.glob(".parts/replies-*")))
    inputs = ("--teacher-model", stored / "model", "--data-path", stored / "data/rows.jsonl", "--output", out)
    label_command.run(words(*inputs, "--generate --top-k 4 --max-new-tokens 3 --on-bad-sample skip"))
    replies = (out / "replies.jsonl").read_text()
    assert earlier and replies.startswith(earlier) and len(replies.splitlines()) == 16
    assert "notice: an earlier release began" in capsys.readouterr().err
