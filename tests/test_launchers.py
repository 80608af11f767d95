"""Every launcher gives flags that megamm and Megatron accept for the model's true sizes, on its stated hardware."""

import functools
import os
import re
import subprocess
import sys
import unittest.mock
from pathlib import Path

import pytest

from megamm.compat.cpu_device import run_megatron_on_cpu
from megamm.families.skeleton import DecoderSizes
from megamm.training.arguments import parse_flags
from megamm.training.draft_flags import check_draft_flags, draft_flags
from megamm.training.flag_rules import check_flags
from megamm.training.layout_rules import plan_stages
from megamm.training.megatron_config import configure_megatron, set_connection_limit
from tests.support.launch import launch

from megatron.training.global_vars import unset_global_variables

EXAMPLES = Path(__file__).parents[1] / "examples"
LAUNCHERS = sorted(path.with_suffix(".sh") for path in EXAMPLES.glob("*/*.yaml") if path.with_suffix(".sh").exists())
# The published models' layers, hidden, intermediate, heads, KV heads, head size, vocabulary;
# then experts, experts a token, layers with experts, and deepstack's layers.
TRUE_SIZES = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": DecoderSizes(30, 576, 1536, 9, 3, 64, 49280),
    "HuggingFaceTB/SmolVLM2-2.2B-Instruct": DecoderSizes(24, 2048, 8192, 32, 32, 64, 49280),
    "Qwen/Qwen2.5-VL-3B-Instruct": DecoderSizes(36, 2048, 11008, 16, 2, 128, 151936),
    "Qwen/Qwen2.5-VL-7B-Instruct": DecoderSizes(28, 3584, 18944, 28, 4, 128, 152064),
    "Qwen/Qwen2.5-VL-32B-Instruct": DecoderSizes(64, 5120, 27648, 40, 8, 128, 152064),
    "Qwen/Qwen2.5-VL-72B-Instruct": DecoderSizes(80, 8192, 29568, 64, 8, 128, 152064),
    "Qwen/Qwen3-VL-2B-Instruct": DecoderSizes(28, 2048, 6144, 16, 8, 128, 151936, deepstack=3),
    "Qwen/Qwen3-VL-8B-Instruct": DecoderSizes(36, 4096, 12288, 32, 8, 128, 151936, deepstack=3),
    "Qwen/Qwen3-VL-32B-Instruct": DecoderSizes(64, 5120, 25600, 64, 8, 128, 151936, deepstack=3),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": DecoderSizes(48, 2048, 6144, 32, 4, 128, 151936, 128, 8, 48, 3),
    "Qwen/Qwen3-VL-235B-A22B-Instruct": DecoderSizes(94, 4096, 12288, 64, 4, 128, 151936, 128, 8, 94, 3),
    "Qwen/Qwen3.5-27B": DecoderSizes(64, 5120, 17408, 24, 4, 256, 248320),
    "Qwen/Qwen3.5-35B-A3B": DecoderSizes(40, 2048, 512, 16, 2, 256, 248320, 256, 8, 40),
    "Qwen/Qwen2.5-Omni-7B": DecoderSizes(28, 3584, 18944, 28, 4, 128, 152064),
    "Qwen/Qwen3-Omni-30B-A3B-Instruct": DecoderSizes(48, 2048, 768, 32, 4, 128, 152064, 128, 8, 48, 3),
    "tencent/HunyuanOCR": DecoderSizes(24, 1024, 3584, 16, 8, 128, 120818),
    "google/gemma-3-4b-it": DecoderSizes(34, 2560, 10240, 8, 4, 256, 262208),
    "google/gemma-3-27b-it": DecoderSizes(62, 5376, 21504, 32, 16, 128, 262208),
}
QWEN3_5_LINEAR_KEY_HEADS = 16


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def commands_of(tmp_path, launcher, *flags, **environment):
    """Runs the launcher with a `python` that prints its arguments. Returns (torchrun's, megamm's) of each call."""
    python = script(tmp_path / "python", "printf '%s\\n' \"$@\" END")
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": python, "NPROC_PER_NODE": "8", **environment}
    output = subprocess.check_output(["bash", launcher, *flags], env=environment, text=True)
    calls = [call.partition("\n--\n") for call in output.split("\nEND\n")[:-1]]
    return [(" ".join(torchrun.split("\n")), rest.split("\n")[1:]) for torchrun, _, rest in calls]


def validate_all(runs, folder):
    """In a process of its own, since Megatron's set-up changes it."""
    run_megatron_on_cpu()
    for flags, ranks in runs:
        print("validating", *flags[:2], flush=True)
        with unittest.mock.patch.dict(os.environ):
            validate(flags, ranks)
        unset_global_variables()


def validate(flags, ranks):
    os.environ["WORLD_SIZE"] = str(ranks)
    drafts = flags[1].endswith("-draft.yaml")
    args = parse_flags(flags, draft_flags(None) if drafts else None)
    if drafts:
        check_draft_flags(args)
    check_flags(args)
    set_connection_limit(args)
    sizes = TRUE_SIZES[args.hf_model]
    stages = plan_stages(args, sizes)
    assert sum(stages) == sizes.layers
    assert sizes.heads % args.tensor_model_parallel_size == 0, "padding heads would waste a rank's time"
    assert "Qwen3.5" not in args.hf_model or QWEN3_5_LINEAR_KEY_HEADS % args.tensor_model_parallel_size == 0
    configure_megatron(args, sizes, stages, train_iters=1000, eval_iters=0)


def gpus_for(launcher):
    nodes, gpus = re.search(r"For (\d+) node\(s\) of (\d+) GPU", launcher.with_suffix(".yaml").read_text()).groups()
    return int(nodes) * int(gpus)


def test_each_model_size_has_a_launcher_that_the_manual_lists_with_its_gpus():
    named = {re.search(r"hf-model: (\S+)", launcher.with_suffix(".yaml").read_text())[1] for launcher in LAUNCHERS}
    assert named == TRUE_SIZES.keys()
    manual = (EXAMPLES.parent / "docs/training.md").read_text()
    for launcher in LAUNCHERS:
        assert re.search(rf"`{launcher.relative_to(EXAMPLES)}`[^|]*\| {gpus_for(launcher)} \|", manual), launcher


def test_every_launcher_is_valid_at_true_size(tmp_path):
    runs = [(commands_of(tmp_path, launcher, DATA="train.jsonl")[0][1], gpus_for(launcher)) for launcher in LAUNCHERS]
    launch(functools.partial(validate_all, runs), tmp_path).succeeded()


def test_the_environment_and_then_the_command_line_override_the_file(tmp_path):
    environment = {"DATA": "my data/*.jsonl", "MODEL": "a/copy", "OUTPUT": "run 1"}
    nodes = {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "first-node"}
    ((torchrun, flags),) = commands_of(tmp_path, LAUNCHERS[0], "--lr", "3", "--save", "else", **environment, **nodes)
    args = parse_flags(flags)
    assert (args.train_data_path, args.hf_model, args.lr) == (["my data/*.jsonl"], "a/copy", 3)
    assert (args.load, args.save) == ("run 1/checkpoints", "else")
    assert "--nnodes 2 --node-rank 1 --master-addr first-node --master-port 29500 --nproc-per-node 8" in torchrun


def test_a_draft_launcher_starts_pretrain_draft(tmp_path):
    environment = {**os.environ, "PYTHON": script(tmp_path / "python", 'echo "$@"'), "NPROC_PER_NODE": "1"}
    for launcher in ("hunyuan_ocr/1b-draft.sh", "qwen3_vl/8b-draft.sh"):
        output = subprocess.check_output(["bash", EXAMPLES / launcher], env=environment, text=True)
        assert "/pretrain_draft.py --config" in output


def test_under_slurm_each_node_of_the_allocation_starts_its_ranks(tmp_path):
    script(tmp_path / "scontrol", "echo node7; echo node8")
    script(tmp_path / "srun", 'shift 2; for node in 0 1; do SLURM_STEP_ID=0 SLURM_NODEID=$node "$@"; done')
    slurm = {"SLURM_JOB_ID": "42", "SLURM_NNODES": "2", "SLURM_JOB_NODELIST": "node[7-8]"}
    calls = commands_of(tmp_path, LAUNCHERS[0], DATA="train.jsonl", **slurm)
    assert len(calls) == 2
    for node, (torchrun, _) in enumerate(calls):
        assert f"--nnodes 2 --node-rank {node} --master-addr node7 --master-port 20042" in torchrun


def test_a_launcher_really_trains_on_one_node(tmp_path, tiny, data):
    environment = {
        "PYTHON": sys.executable,
        "MODEL": tiny("idefics3"),
        "DATA": data,
        "OUTPUT": tmp_path,
        "NPROC_PER_NODE": "1",
    }
    launcher = ["bash", EXAMPLES / "smolvlm/256m.sh", "--seq-length", "140", "--global-batch-size", "2"]
    subprocess.run(launcher, env={**os.environ, **environment}, check=True, timeout=300)
    assert (tmp_path / "model/model.safetensors").exists()
    assert (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").exists()


@pytest.mark.parametrize("stage", ["stage1", "stage2"])
def test_the_from_parts_stages_are_valid(stage):
    check_flags(parse_flags(["--config", str(EXAMPLES / f"from_parts/{stage}.yaml")]))
