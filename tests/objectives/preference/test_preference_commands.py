"""The flags of `--task preference`, and the commands that take them."""

import functools
import json

import pytest

from megamm.errors import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from tests.commands.test_check_objectives import check_with_a_fault, flags_for
from tests.support.launch import command, launch, words
from tests.support.layouts import SP, cp, ep, pp, tp
from tests.support.preferences import BASE, write_pairs


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--teacher-model other", "--teacher-model does not apply to --task preference"),
        ("--teacher-logits folder", "--teacher-logits does not apply"),
        ("--kd-ratio 1", "--kd-ratio does not apply"),
        ("--mtp-num-layers 1", "--mtp-num-layers does not apply"),
        ("--loss-normalization sample", "--loss-normalization does not apply"),
        ("--train-on-prompt", "--train-on-prompt does not apply"),
        ("--on-long-sample truncate", "--on-long-sample truncate does not apply"),
        ("--on-long-sample split", "--on-long-sample split does not apply"),
        ("--lora-rank 2 --lora-dropout 0.1", "--lora-dropout does not apply"),
        ("--num-labels 2", "--num-labels needs --task classification"),
        ("--preference-loss simpo --reference-model other", "--reference-model does not apply to --preference-loss"),
        ("--simpo-gamma 1", "--simpo-gamma needs --preference-loss simpo"),
        ("--preference-beta 0", "--preference-beta is 0.0"),
        ("--task causal-lm", "--preference-beta needs --task preference"),
    ],
)
def test_a_flag_that_does_not_apply_is_refused_by_name(flags, phrase):
    with pytest.raises(UserError, match=phrase):
        check_flags(parse_flags(words("--hf-model model --train-data-path pairs.jsonl", BASE, flags)))


def test_inspect_shows_both_sides_of_a_pair(tmp_path, tiny):
    data, page = write_pairs(tmp_path / "pairs.jsonl", (1, 0)), tmp_path / "page.html"
    with data.open("a") as file:
        file.write(json.dumps({"prompt": "what", "chosen": "a cat", "rejected": "a cat"}) + "\n")
        file.write(json.dumps({"chosen": "a red cat", "rejected": "a red dog"}))
    flags = ("--hf-model", tiny("qwen3_vl"), "--train-data-path", data, BASE, "--all --output", page)
    (output,) = command(tmp_path, "inspect", *flags).succeeded().outputs
    assert "4 of 4 rows examined; 1 bad" in output and "read as two plain texts" in output
    assert all(text in page.read_text() for text in ("line 2 chosen", "line 2 rejected", "same reply"))


def test_a_dry_run_counts_a_second_copy_only_where_there_is_one(tmp_path, tiny):
    def plan(*flags):
        model = ("--hf-model", tiny("qwen3_vl"), "--task preference --seq-length 256 --json --dry-run")
        return json.loads(command(tmp_path, "plan", *model, *flags).succeeded().outputs[0])["dry_run"]

    other = tiny("qwen3_vl", num_hidden_layers=5, vocab_size=400)
    plain, copied = plan("--gpus 1 --preference-loss simpo"), plan("--gpus 2 --preference-loss mpo", cp(2))
    assert copied["values"] == 2 * plain["values"]
    assert plan("--gpus 2 --lora-rank 1", pp(2))["values"] < 1.1 * plain["values"]
    assert plan("--gpus 2 --reference-model", other, tp(2), SP)["values"] > copied["values"]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("qwen3_vl", cp(2)),
        ("qwen3_vl_moe", f"{ep(2)} --preference-loss mpo --lora-rank 2 --moe-aux-loss-coeff 0.1"),
        ("qwen2_5_vl", "--preference-loss ipo --preference-beta 0.5 --reference-model @qwen2_vl"),
        ("llama", "--preference-loss simpo --preference-beta 2 --simpo-gamma 1"),
    ],
)
def test_check_proves_each_loss(tmp_path, tiny, model, flags):
    output = command(tmp_path, *flags_for(tiny, model, f"--task preference {flags}")).succeeded().outputs[0]
    assert "numbers of plain Hugging Face" in output and "does not check" not in output


def test_check_fails_where_a_pairs_gradient_is_a_tenth_too_large(tmp_path, tiny):
    target, flags = "megamm.objectives.preference.scoring._sum_by_reply", flags_for(tiny, "llama", "--task preference")
    launch(functools.partial(check_with_a_fault, target, flags), tmp_path).refused("WRONG")
