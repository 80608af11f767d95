"""A model that trains through its own `forward` gives plain transformers' numbers. There is one type a mechanism."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, LongcatFlashModel

from tests.support import own_forward
from tests.support.launch import command, train
from tests.support.layouts import EP_OVERLAP, FSDP, FULL, INTERLEAVED, OFFLOAD, SHARDED, cp, ep, pp, tp
from tests.support.parity import assert_close_per_tensor, assert_same_steps
from tests.support.tensors import assert_identical

RECIPE = f"--own-forward --lr {own_forward.LR} --lr-decay-style constant --adam-eps 1e-5 --weight-decay 0 --clip-grad 0"
CP2 = cp(2).partition(" --cp-comm-type")[0]
OVERLAP = f"{SHARDED} --overlap-grad-reduce --ddp-bucket-size 2000"
NO_BALANCE = "--moe-aux-loss-coeff 0"
NEEDS_FSDP = pytest.mark.skipif(not own_forward.HAS_FSDP, reason="this torch's FSDP cannot reduce unused parameters")
NEEDS_LONGCATS_EXPERTS = pytest.mark.skipif(
    not LongcatFlashModel._can_set_experts_implementation(), reason="its experts lack transformers' interface here"
)


def inputs(folder):
    return "--hf-model", folder, "--train-data-path", folder / "data/train.jsonl", RECIPE


def case(mechanism, model_type, ranks, flags, frozen=()):
    return pytest.param(model_type, ranks, flags, frozen, id=mechanism, marks=NEEDS_FSDP if FSDP in flags else ())


@pytest.mark.parametrize(
    ("model_type", "ranks", "flags", "frozen"),
    [
        case("per-layer-inputs-shared-keys-cap-video-audio", "gemma4", 2, f"{pp(2)} {FULL} --seq-length 320"),
        # One rank has text only, and so skips the tower and the layers that attend to the image.
        case("cross-attention", "mllama", 2, f"{FSDP} {FULL} --no-packing"),
        case("cross-attention-overlapped", "mllama", 2, f"{OVERLAP} --no-packing"),
        case("convolutions", "lfm2_vl", 4, f"{tp(2)} {CP2} {FULL}"),
        case("layers-that-share-weights", "zamba2", 2, f"{pp(2)} {INTERLEAVED} {FULL}"),
        case("state-space", "mamba2", 2, f"{pp(2)} {INTERLEAVED}"),
        # The ranks get packs of other numbers of samples.
        case("chunked-mask-own-experts", "llama4", 2, f"{ep(2)} {FULL} {OVERLAP} {NO_BALANCE} --seq-length 110"),
        case("overlap-and-offload", "llama4", 2, f"{ep(2)} {EP_OVERLAP} {OFFLOAD} {NO_BALANCE} --seq-length 110"),
        case("four-dimensional-stream", "glm5_next", 2, f"{pp(2)} {NO_BALANCE}"),
        case("sharded-layers-that-return-tuples", "glm5_next", 2, f"{FSDP} {CP2} {NO_BALANCE}"),
        case("prefix-mask-fused-files", "molmo2", 2, f"{tp(2)} --freeze vision", frozen=("vision_tower",)),
        case("masked-logits", "chameleon", 1, "--freeze vision", frozen=("vqmodel",)),
        case("batch-normalisation", "nemotron_h_omni", 2, f"{SHARDED} {NO_BALANCE} --seq-length 256"),
        case("layers-that-run-twice", "inkling2_loop", 2, f"{FSDP} {ep(2)} {NO_BALANCE}"),
        case("sharded-experts", "llama4", 4, f"{FSDP} {ep(2)} {NO_BALANCE} --seq-length 110 --global-batch-size 4"),
        case("head-with-a-bias", "phi", 1, ""),
    ],
)
def test_it_matches_plain_hf_and_exports_in_the_sources_layout(tmp_path, any_type, model_type, ranks, flags, frozen):
    folder, export = any_type(model_type), tmp_path / "export"
    steps = "--no-shuffle --seq-length 160 --global-batch-size 2 --train-iters 2 --num-workers 0"
    flags = (*inputs(folder), steps, flags, "--export-hf", export)
    run = train(tmp_path, *flags, ranks=ranks, record=(1, 2), reuse=True).succeeded()
    assert "its own forward" in run.outputs[0]
    assert "--no-packing" in flags[-3] or sum(line["samples"] for line in run.steps) > 4, "a pack must hold several"
    expected, trained = own_forward.train(folder, [line["samples"] for line in run.steps], frozen, run.gradients)
    assert_same_steps(run, expected)

    assert load_file(export / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    before, after = own_forward.load(folder), own_forward.load(export)
    for (name, buffer), (_, exported) in zip(before.named_buffers(), after.named_buffers(), strict=True):
        assert torch.equal(buffer, exported), name
    ours, wanted = (
        {name: x.detach() - before.get_parameter(name).detach() for name, x in model.named_parameters()}
        for model in (after, trained)
    )
    assert_close_per_tensor(ours, wanted, 1e-3, 1e-4)


def test_ungated_experts_and_a_moving_bias_are_resumed_in_another_layout_and_exported(tmp_path, any_type):
    folder, saved, export = any_type("nemotron_h"), tmp_path / "saved", tmp_path / "export"
    flags = (*inputs(folder), "--no-shuffle --seq-length 110 --global-batch-size 2 --train-iters 2 --num-workers 0")
    flags += ("--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.03 --save", saved, "--load", saved)
    first = train(tmp_path, *flags, tp(2), ep(2), FULL, "--exit-interval 1", ranks=2, record=[1], reuse=True)
    rest = train(tmp_path, *flags, pp(2), "--export-hf", export, ranks=2, record=[2])
    runs = first.succeeded(), rest.succeeded()
    samples = [run.steps[0]["samples"] for run in runs]
    expected, trained = own_forward.train(folder, samples, (), lambda step: runs[step - 1].gradients(step), 0.03)
    for run, step in zip(runs, expected, strict=True):
        assert_same_steps(run, [step])
    assert load_file(export / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    before, after, wanted = (x.state_dict() for x in (own_forward.load(folder), own_forward.load(export), trained))
    assert_close_per_tensor(*({name: x[name] - before[name] for name in before} for x in (after, wanted)), 1e-3, 1e-4)


@pytest.mark.parametrize("flags", [pp(2), f"{pp(2)} --lora-rank 2"], ids=["whole", "lora"])
def test_added_tokens_get_a_row_in_each_table_of_tokens(tmp_path, any_type, flags):
    folder, export, rows = any_type("gemma4_text"), tmp_path / "export", tmp_path / "rows.jsonl"
    model, tokenizer = own_forward.load(folder), AutoTokenizer.from_pretrained(folder)
    size = model.config.vocab_size
    tokens = [f"<t{number}>" for number in range(size - len(tokenizer) + 2)]  # two more than there are spare rows
    text = f"a cat {tokens[-1]} near {tokens[-2]} a dog"
    rows.write_text(json.dumps({"text": text}))
    flags = RECIPE, "--no-packing --seq-length 64 --train-iters 2 --num-workers 0", flags, "--add-tokens", *tokens
    data = "--train-data-path", rows, "--valid-data-path", rows
    run = train(tmp_path, "--hf-model", folder, *data, *flags, "--export-hf", export, ranks=2, reuse=True).succeeded()

    grown = AutoTokenizer.from_pretrained(export)
    ids = torch.tensor([[*grown.encode(text), grown.eos_token_id]])
    model.resize_token_embeddings(size + 2, mean_resizing=False)
    for table in (model.model.embed_tokens, model.model.embed_tokens_per_layer):
        table.weight.data[len(tokenizer) :] = table.weight.data[: len(tokenizer)].mean(0)
    assert run.steps[0]["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)
    is_adapter = (export / "adapter_config.json").exists()
    trained = peft.PeftModel.from_pretrained(model, export) if is_adapter else own_forward.load(export)
    assert run.lines[-1]["valid_loss"] == pytest.approx(trained(ids, labels=ids).loss.item(), rel=1e-5)
    per_layer = (trained.get_base_model() if is_adapter else trained).model.embed_tokens_per_layer
    assert not torch.equal(*per_layer(torch.tensor([size, size + 1]))), "the new rows must train"


def test_a_run_in_bf16_resumes_bit_for_bit_and_keeps_an_infinite_buffer(tmp_path, any_type):
    """Its routers' weights stay in fp32, and so lie apart in the distributed optimizer."""
    source, folder = any_type("nemotron_h_omni"), tmp_path / "model"
    folder.mkdir()
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    tensors = load_file(source / "model.safetensors")
    variance = next(key for key in tensors if key.endswith("running_var"))
    tensors[variance][0] = torch.inf
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    flags = (*inputs(folder), SHARDED, "--bf16 --seq-length 256 --global-batch-size 2 --train-iters 3 --num-workers 1")
    whole = train(tmp_path, *flags, "--export-hf", tmp_path / "whole").succeeded()
    flags += ("--save", tmp_path / "saved", "--load", tmp_path / "saved")
    first, rest = (train(tmp_path, *flags, more).succeeded() for more in ("--exit-interval 2", ""))
    assert [line["loss"] for line in first.steps + rest.steps] == [line["loss"] for line in whole.steps]
    command(tmp_path, "export --load", tmp_path / "saved", "--output", tmp_path / "converted").succeeded()
    assert_identical(tmp_path / "converted", tmp_path / "whole")
    assert load_file(tmp_path / "whole/model.safetensors")[variance][0] == torch.inf


@pytest.mark.parametrize(
    ("model_type", "ranks", "flags"),
    [("inkling2", 1, ""), pytest.param("inkling2", 2, FSDP, marks=NEEDS_FSDP), ("ovis2_5", 1, "")],
    ids=["weights-in-fp32", "gathered-in-fp32", "unsaved-buffer-in-bf16"],
)
def test_in_bf16_each_tensor_has_the_type_that_the_models_code_counts_on(tmp_path, any_type, model_type, ranks, flags):
    folder, steps = any_type(model_type), "--no-shuffle --seq-length 160 --train-iters 1 --num-workers 0"
    (line,) = train(tmp_path, *inputs(folder), steps, "--bf16", flags, ranks=ranks, reuse=True).succeeded().steps
    assert line["loss"] == pytest.approx(own_forward.train(folder, [line["samples"]])[0][0].loss, rel=1e-2)


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("paligemma", f"{tp(2)} --lora-rank 2 --lora-targets all-linear"),  # The reply is the processor's `suffix`.
        ("jamba", f"{CP2} --lora-rank 2"),  # with a balance loss, and projections whose weights the mixer reads
        ("ernie4_5_vl_moe", ep(2)),  # Text alone does not reach the experts for images.
        pytest.param("longcat_flash", ep(2), marks=NEEDS_LONGCATS_EXPERTS),  # Its routers may choose no expert.
        ("deepseek_v4", ""),  # Its first routers look their choice up by the token's id.
    ],
)
def test_megamm_check_passes(tmp_path, any_type, model_type, flags):
    run = command(tmp_path, "check --own-forward --hf-model", any_type(model_type), flags).succeeded()
    assert "gives the numbers of plain Hugging Face" in run.outputs[0]


def test_a_merged_adapter_is_the_model_that_was_validated(tmp_path, any_type):
    folder = any_type("molmo2")
    flags = "--lora-rank 2 --merge-lora --lr 1e-2 --seq-length 160 --train-iters 2 --num-workers 0 --valid-data-path"
    run = train(tmp_path, *inputs(folder), flags, folder / "data/train.jsonl", "--export-hf", tmp_path / "export")
    (tmp_path / "export/data").symlink_to(folder / "data")
    rows = len((folder / "data/train.jsonl").read_text().splitlines())
    (before,), (after,) = (own_forward.train(model, [rows])[0] for model in (folder, tmp_path / "export"))
    assert run.succeeded().lines[-1]["valid_loss"] == pytest.approx(after.loss, rel=1e-5)
    assert after.loss < before.loss - 1e-2


def test_a_validation_leaves_alone_the_weights_that_the_model_rescales_to_evaluate(tmp_path, any_type):
    folder, export = any_type("rwkv"), tmp_path / "export"
    flags = "--seq-length 160 --train-iters 1 --num-workers 0 --valid-data-path", folder / "data/train.jsonl"
    train(tmp_path, *inputs(folder), *flags, "--export-hf", export, reuse=True).succeeded()
    before, after = (load_file(path / "model.safetensors") for path in (folder, export))
    moved = max((after[key] - before[key]).abs().max() for key in before)
    assert moved == pytest.approx(own_forward.LR, rel=1e-2), "Adam's first step moves a weight by at most the rate"


def test_a_row_whose_image_is_damaged_is_skipped(tmp_path, any_type):
    folder = any_type("lfm2_vl")
    rows = (folder / "data/train.jsonl").read_text().splitlines()
    (tmp_path / "image0.png").write_bytes((folder / "data/image0.png").read_bytes()[:200])
    (tmp_path / "rows.jsonl").write_text("\n".join(rows[:3]))
    flags = "--seq-length 160 --train-epochs 1 --on-bad-sample skip --max-skipped-fraction 0.5 --num-workers 0"
    run = train(tmp_path, *inputs(folder)[:2], RECIPE, flags, "--train-data-path", tmp_path / "rows.jsonl").succeeded()
    assert sum(line["samples"] for line in run.steps) == 2
    assert "image0.png" in json.loads((run.folder / "skipped-samples.jsonl").read_text())["cause"]
