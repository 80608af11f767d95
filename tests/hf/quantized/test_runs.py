"""Runs and commands on quantized weights, against plain transformers on the dequantized model."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations import compressed_tensors

import pretrain_vlm
from megamm.commands import export as export_command
from megamm.hf.safetensors_folder import SafetensorsFolder
from tests.support import oracle
from tests.support.adapters import save_adapter
from tests.support.frozen_step import FROZEN_STEP
from tests.support.launch import command, launch, train, words
from tests.support.parity import BASE, assert_same_steps, assert_same_update, expect
from tests.support.quantized import WEIGHTS, config_of, copy_with, in_compressed_tensors, in_fp8, scheme
from tests.support.teachers import assert_top_k_equals_hf
from tests.support.tensors import assert_identical

FP8, INT4 = "FP8 with blocks of 8 x 16", "compressed-tensors (int4 per group of 8)"
TP, PP, EP = (f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert"))


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    """By the format's name: the quantized folder and its plain twin."""
    fp8, plain = in_fp8(tiny("qwen3_vl_moe"), tmp_path_factory.mktemp("fp8"))
    # As Kimi K2.5 has it.
    config = config_of(plain)
    config["text_config"]["quantization_config"] = config_of(fp8)["quantization_config"]
    (fp8 / "config.json").write_text(json.dumps(config))
    groups = {"group_0": scheme(num_bits=4, strategy="group", group_size=8)}
    int4 = in_compressed_tensors(tiny("qwen3_moe", moe_intermediate_size=24), tmp_path_factory.mktemp("int4"), groups)
    return {FP8: (fp8, plain), INT4: int4}


@pytest.fixture(scope="module")
def rows(tmp_path_factory, data):
    """By the format's name. The second model has no tower."""
    text = tmp_path_factory.mktemp("text") / "train.jsonl"
    text.write_text("".join(line for line in data.read_text().splitlines(True) if '"image"' not in line))
    return {FP8: data, INT4: text}


def assert_is_plain(export, twin, name, holds="plain float32 tensors"):
    assert load_file(export / WEIGHTS).keys() == load_file(twin / WEIGHTS).keys()
    assert config_of(export) == config_of(twin)
    marker = json.loads((export / "megamm_export.json").read_text())
    assert (marker["holds"], marker["dequantized_from"]) == (holds, name)


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        (FP8, 4, f"{TP} --sequence-parallel {PP} {EP}"),
        (FP8, 2, f"{TP} --broadcast-weights"),
        (INT4, 2, "--use-torch-fsdp2"),
        (INT4, 4, f"{TP} --sequence-parallel {EP}"),
    ],
    ids=["fp8-tp-pp-ep", "fp8-broadcast", "int4-fsdp", "int4-tp-ep"],
)
def test_training_matches_plain_hf_and_exports_a_plain_model(tmp_path, models, rows, name, ranks, layout):
    (quantized, plain), export = models[name], tmp_path / "export"
    inputs = ("--hf-model", quantized, "--train-data-path", rows[name], "--export-hf", export)
    run = train(tmp_path, *inputs, BASE, "--train-iters 2", layout, ranks=ranks, record=(1, 2), reuse=True).succeeded()
    steps, trained = expect(plain, rows[name], tuple(line["samples"] for line in run.steps))
    assert_same_steps(run, steps)
    assert_same_update(plain, export, trained)
    assert_is_plain(export, plain, name)
    assert f"the weights of {quantized}, dequantized from {name}\n" in run.outputs[0]
    assert f"exported to {export}: plain float32 tensors. The source was in {name}\n" in run.outputs[0]


@pytest.mark.skipif(
    not hasattr(compressed_tensors, "CompressedTensorsDequantize"),
    reason="this release of transformers does not dequantize as it loads, so the scales stay in its model",
)
def test_transformers_loads_the_int4_experts_as_their_twin(models):
    quantized, plain = models[INT4]
    section = config_of(quantized)["quantization_config"] | {"dequantize": True}
    folder = copy_with(quantized, quantized.with_name("dequantizing"), quantization_config=section)
    torch.testing.assert_close(*(oracle.load_model(one).state_dict() for one in (folder, plain)), rtol=0, atol=0)


def count_bytes(flags, folder):
    read, sizes = SafetensorsFolder.read, []

    def counted(*args):
        tensor = read(*args)
        sizes.append(tensor.nbytes if ".experts." in args[1] else 0)
        return tensor

    SafetensorsFolder.read = counted
    pretrain_vlm.main(flags)
    print(sum(sizes))


@pytest.mark.parametrize(("name", "layout"), [(FP8, EP), (INT4, PP)], ids=["fp8-ep", "int4-pp"])
def test_each_rank_reads_half_of_the_experts_codes_and_scales(tmp_path, models, rows, name, layout):
    flags = words("--hf-model", models[name][0], "--train-data-path", rows[name], BASE, "--train-iters 1", layout)
    run = launch(functools.partial(count_bytes, flags), tmp_path, 2).succeeded()
    stored = load_file(models[name][0] / WEIGHTS)
    whole = sum(tensor.nbytes for key, tensor in stored.items() if ".experts." in key and not key.endswith("_shape"))
    assert [int(output.split()[-1]) for output in run.outputs] == [whole // 2] * 2


def test_a_quantized_teacher_of_its_twin_gives_no_divergence(tmp_path, models, data):
    quantized, plain = models[FP8]
    flags = ("--hf-model", plain, "--teacher-model", quantized, "--kd-ratio 1 --train-data-path", data, FROZEN_STEP)
    run = train(tmp_path, *flags, reuse=True).succeeded()
    assert all(abs(line["loss"]) < 1e-7 and line["ce_loss"] > 1 for line in run.steps)
    assert run.steps
    assert f"teacher  {quantized}, dequantized from {FP8};" in run.outputs[0]


def test_an_adapter_on_a_quantized_base_resumes_and_merges(tmp_path, models, data, capsys):
    (quantized, plain), saved, export = models[FP8], tmp_path / "saved", tmp_path / "export"
    base = shutil.copytree(quantized, tmp_path / "base")
    adapted = save_adapter(plain, tmp_path / "adapter", target_modules=r".*language_model.*\.[qo]_proj")
    flags = (
        "--hf-model",
        base,
        "--lora-load",
        tmp_path / "adapter",
        "--train-data-path",
        data,
        FROZEN_STEP,
        "--no-shuffle",
    )
    flags += ("--save", saved, "--load", saved, "--export-hf", export)
    first = train(tmp_path, *flags, "--exit-interval 1", reuse=True).succeeded()
    second = train(tmp_path, *flags).succeeded()
    samples, start = oracle.load_samples(plain, data) * 2, 0
    for line in (*first.steps, *second.steps):
        step = samples[start : (start := start + line["samples"])]
        assert line["loss"] == pytest.approx(oracle.evaluate(adapted, step), rel=1e-5)
    assert [line["iteration"] for line in second.steps] == [2]
    assert f"a float32 adapter for the dequantized model. The source was in {FP8}" in second.outputs[0]
    assert_identical(export, tmp_path / "adapter")

    export_command.run(words("--load", saved, "--merge-lora --output", tmp_path / "merged"))
    assert f"plain float32 tensors. The source was in {FP8}" in capsys.readouterr().out
    assert_is_plain(tmp_path / "merged", plain, FP8)
    merged = oracle.load_model(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, adapted.merge_and_unload().state_dict())


def test_an_import_exports_what_transformers_loads_in_the_configs_dtype(tmp_path, tiny):
    model, imported, export = (
        tiny("llama", dtype=torch.bfloat16, intermediate_size=64),
        tmp_path / "in",
        tmp_path / "out",
    )
    quantized, _ = in_fp8(model, tmp_path)
    run = command(tmp_path, "import --hf-model", quantized, "--output", imported).succeeded()
    assert f"{imported}, dequantized from {FP8}" in run.outputs[0]
    export_command.run(words("--load", imported, "--output", export))
    assert_is_plain(export, model, FP8, "plain bfloat16 tensors")
    torch.testing.assert_close(*(oracle.load_model(one).state_dict() for one in (export, quantized)), rtol=0, atol=0)


def test_a_bf16_run_exports_bf16_and_carries_an_extra_head_dequantized(tmp_path, tiny, rows):
    model, export = tiny("llama", dtype=torch.bfloat16, intermediate_size=64), tmp_path / "export"
    tensors = load_file(model / WEIGHTS) | {"mtp.layers.0.mlp.up_proj.weight": torch.randn(16, 32).bfloat16()}
    quantized, plain = in_fp8(copy_with(model, tmp_path / "whole", tensors), tmp_path)
    flags = ("--hf-model", quantized, "--train-data-path", rows[INT4], FROZEN_STEP, "--bf16 --export-hf", export)
    train(tmp_path, *flags, "--save", tmp_path / "saved", reuse=True).succeeded()
    assert_is_plain(export, plain, FP8, "plain bfloat16 tensors")
    rounded = {key: value.bfloat16() for key, value in load_file(plain / WEIGHTS).items()}
    torch.testing.assert_close(load_file(export / WEIGHTS), rounded, rtol=0, atol=0)
    export_command.run(words("--load", tmp_path / "saved", "--output", tmp_path / "again"))
    assert_is_plain(tmp_path / "again", plain, FP8, "plain bfloat16 tensors")
    assert_identical(tmp_path / "again", export)


def test_a_quantized_teacher_labels_with_its_twins_logits(tmp_path, models, data):
    quantized, plain = models[FP8]
    flags = ("--data-path", data, "--output", tmp_path / "logits", "--top-k 4")
    command(tmp_path, "label --teacher-model", quantized, *flags).succeeded()
    assert_top_k_equals_hf(plain, data, tmp_path / "logits", 4)


def test_check_and_plan_take_a_quantized_model(tmp_path, models):
    quantized, plain = models[INT4]
    assert "gives the numbers of plain" in command(tmp_path, "check --hf-model", quantized).succeeded().outputs[0]
    flags = "--gpus 2 --gpu-memory 80 --seq-length 128"
    plans = [command(tmp_path, "plan --hf-model", one, flags).succeeded().outputs[0] for one in (quantized, plain)]
    assert plans[0].replace(str(quantized), str(plain)) == plans[1]
