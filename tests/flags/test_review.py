"""One message names all that must change in a command line, and one round of edits suffices."""

import re

import pytest

from megamm import UserError
from megamm.commands.main import main as megamm
from megamm.flags.parser import read_flags
from megamm.flags.review import Review
from megamm.training.setup.recipe import reviewed_recipe
from tests.support.launch import words

BASE = "--seq-length 64 --train-iters 4 --lr 1e-3"


def items_of(message):
    return re.split(r"\n- ", message)[1:] or [message]


def refusals(*flags, with_model=False):
    with pytest.raises(UserError) as error:
        review = Review.of_flags(read_flags(words(*flags)))
        reviewed_recipe(review) if with_model else review.passed()
    return items_of(str(error.value))


def assert_one_each(items, *phrases):
    assert [sum(phrase in item for item in items) for phrase in phrases] == [1] * len(phrases), items
    assert len(items) == len(phrases), items


def test_every_kind_of_refusal_comes_at_once(tiny):
    flags = """
        --zzz 1 2 --fp16 --DDP-impl local --micro-batch-size two --attention-backend fast --moe-layer-freq [0]*
        --save '' --clip-grad -1 --adam-beta2 1 --wandb-entity team --min-lr 1 --dataloader-type cyclic --bf16 true
        --hidden-size 64 --num-layers 4 --moe-aux-loss-coeff 0.1 --moe-grouped-gemm --tensor-model-parallel-size 2
        --freeze vision --exit-signal SIGKILL
    """
    assert_one_each(
        refusals("--hf-model", tiny("llama"), BASE, flags, with_model=True),
        *("--zzz is not a flag", "--fp16 is a Megatron flag", "--DDP-impl is not a flag of this Megatron"),
        *("--micro-batch-size: invalid int", "fast is not one of", "[0]* is not a number", "--save"),
        *("--clip-grad is -1", "--adam-beta2 is 1", "--wandb-entity needs", "--min-lr 1.0 is above"),
        *("--dataloader-type cyclic", "true. --bf16 takes fewer", "is 64, and the model's config.json gives 32"),
        *("--moe-aux-loss-coeff needs a mixture", "--moe-grouped-gemm needs a mixture", "does not divide the 1 rank"),
        *("--freeze vision", "SIGKILL is no request"),
    )


def test_what_follows_from_removing_a_flag_is_named_with_it(tiny, monkeypatch):
    flags = "--use-torch-fsdp2 --overlap-grad-reduce --ddp-bucket-size 9"
    assert_one_each(
        refusals(BASE, flags), "--overlap-grad-reduce does not apply", "Then, without --overlap-grad-reduce: --ddp-bu"
    )
    monkeypatch.setenv("WORLD_SIZE", "2")
    flags = "--pipeline-model-parallel-size 4 --num-virtual-stages-per-pipeline-rank 2 --expert-model-parallel-size 8"
    assert_one_each(
        refusals("--hf-model", tiny("qwen3_moe"), BASE, flags, with_model=True),
        "layouts that work on 2 rank(s), without --num-virtual-stages-per-pipeline-rank:",
        "Then, without --pipeline-model-parallel-size: --expert-model-parallel-size 8 must divide",
        "--num-virtual-stages-per-pipeline-rank needs --pipeline-model-parallel-size above 1",
    )


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--train-iters 0", "--train-iters is 0"),
        ("--lr fast --min-lr 1e-5", "--lr: invalid float"),
        ("--save '' --save-interval 2 --save-retain-interval 4", "--save"),
        ("--lora-rank 0 --lora-alpha 8", "--lora-rank is 0"),
        ("--optimizer lion --sgd-momentum 0.5", "--optimizer"),
        ("--save ck --save-interval 2 --save-retain-interval 5", "5 must be a multiple of --save-interval"),
    ],
)
def test_a_bad_value_brings_no_refusal_of_what_depends_on_it(tiny, flags, phrase):
    assert_one_each(refusals("--hf-model", tiny("llama"), BASE, flags, with_model=True), phrase)


def test_missing_flags_do_not_hide_what_the_model_refuses(tiny):
    items = refusals("--hf-model", tiny("llama"), "--num-experts 8", with_model=True)
    assert_one_each(items, "--seq-length is required", "--lr is required", "give one of", "--num-experts is 8")


def test_a_file_and_its_stages_are_refused_key_by_key(tmp_path, tiny):
    (path := tmp_path / "run.yaml").write_text(
        "model: {hidden_size: 64, swiglu: true}\nfp16: true\nbf16: maybe\nseed: -1\nlearning_rate: 1\n"
        "train-stages: {2: {seed: 2, zzz: 1}}\n"
    )
    assert_one_each(
        refusals("--hf-model", tiny("llama"), BASE, "--config", path, "--yyy", with_model=True),
        *("run.yaml: --fp16", "run.yaml: bf16 is a switch", "run.yaml: --learning-rate", "--yyy", "--seed is -1"),
        *("after step 2: --zzz", "after step 2: --seed is the same", "--hidden-size is 64"),
    )


@pytest.mark.parametrize(
    ("command", "own"),
    [
        ("check --pipeline-model-parallel-size 8", ["cannot place the model's 4 layers"]),
        ("plan --gpus 2 --pipeline-model-parallel-size 4", ["--gpu-memory is required", "does not divide the 2"]),
        ("inspect", []),
    ],
)
def test_the_commands_refuse_in_the_same_way(tiny, command, own, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("torch.set_num_threads", lambda threads: None)
    flags = "--fp16 --seed 0 --wandb-entity team --num-layers 9 --swiglu --use-mcore-models --moe-z-loss-coeff 1"
    with pytest.raises(SystemExit) as error:
        megamm(words(command, "--hf-model", tiny("llama"), BASE, flags))
    shared = "--fp16", "--seed is 0", "--wandb-entity", "--num-layers is 9", "--moe-z-loss-coeff"
    assert_one_each(items_of(error.value.code), *shared, *own)


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ("--dataloader-type external", "--dataloader-type single"),
        ("--use-flash-attn", "--use-flash-attn --attention-backend unfused"),
        ("--decoder-seq-length 64", "--decoder-seq-length 128"),
        ("--tokenizer-model m/ --hf-model m", "--tokenizer-model other --hf-model m"),
        ("--full-validation", "--full-validation --eval-iters 2"),
        ("--exit-on-missing-checkpoint --load a --save b", "--exit-on-missing-checkpoint --load a --save a"),
        ("--eval-global-batch-size 4 --global-batch-size 4", "--eval-global-batch-size 2 --global-batch-size 4"),
        ("--no-initialization", "--no-initialization --random-init"),
    ],
)
def test_a_flag_that_asks_for_what_megamm_does_is_taken_only_where_that_is_true(true, false):
    assert true.split()[0] in Review.of_flags(read_flags(words(BASE, true))).passed().taken
    assert_one_each(refusals(BASE, false), "is not what megamm does")


@pytest.mark.parametrize("flags", ["--hf-revision v1", "--hf-revison v1"])
def test_no_other_revision_is_opened_in_place_of_one_that_is_refused(tiny, flags):
    assert_one_each(refusals("--hf-model", tiny("llama"), BASE, flags, "--num-layers 9", with_model=True), "--hf-revis")
