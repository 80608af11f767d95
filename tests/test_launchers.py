"""Every launcher, at its model's true size and on its stated hardware, is accepted, fits, and shards as it should."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.shapes import MODELS, true_config
from megamm.commands.plan.dry_run import dry_run
from megamm.commands.plan.flags import parse
from megamm.commands.plan.ranking import GIB, Planner
from megamm.commands.plan.workload import open_workload
from megamm.flags.megatron_args import as_args
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.training.setup.towers import on_all_stages
from tests.support.launch import launch
from tests.support.own_forward import HAS_FSDP

EXAMPLES = Path(__file__).parents[1] / "examples"
LAUNCHERS = sorted(path.with_suffix(".sh") for path in EXAMPLES.glob("*/*.yaml") if path.with_suffix(".sh").exists())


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


def hardware_of(launcher):
    """GPUs in all, and the GB of each."""
    header = re.search(
        r"For (\d+) node\(s\) of (\d+) GPU\(s\) with (\d+) GB", launcher.with_suffix(".yaml").read_text()
    )
    return int(header[1]) * int(header[2]), int(header[3])


def plan_each(commands, folder):
    """In a process of its own, since Megatron's set-up changes it. The dry run has Megatron validate the flags."""
    for name, flags in commands.items():
        print("planning", name, flush=True)
        planner = Planner(workload := open_workload(parse(flags)))
        estimate = planner.estimate(layout := planner.as_given())
        text = workload.model.config.get_text_config()
        heads = [text.num_attention_heads, getattr(text, "linear_num_key_heads", 0)]
        found = {
            "fits": estimate.fits,
            "GiB": estimate.fullest.total / GIB,
            "pads heads": any(count % layout.tp for count in heads),
            "ranks": max(layout.tp, layout.ep) * layout.pp,
            "stages": len(layout.stages),
            "on all stages": on_all_stages(layout.config, workload.model),
            "has family": not (workload.model.family.inferred or workload.model.family.own_forward),
            "own forward": bool(workload.model.family.own_forward),
        }
        if found["ranks"] > 1:  # Otherwise every rank runs the whole model.
            found |= dry_run(workload, layout)._asdict()
        (folder / f"{name}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder, commands = tmp_path_factory.mktemp("launchers"), {}
    for model in MODELS:
        true_config(model).save_pretrained(folder / model)
    for launcher in LAUNCHERS:
        settings = launcher.with_suffix(".yaml").read_text()
        if not HAS_FSDP and launcher.parent.name == "gemma4" and "use-torch-fsdp2" in settings:
            continue  # This torch's FSDP is refused for a model's own forward.
        flags, (gpus, memory) = commands_of(folder, launcher, DATA="train.jsonl")[0][1], hardware_of(launcher)
        for flag, model in re.findall(r"(hf-model|teacher-model): (\S+)", settings):
            flags += [f"--{flag}", str(folder / model)]
        commands[name_of(launcher)] = [*flags, "--gpus", str(gpus), "--gpu-memory", str(memory)]
    outcome = launch(functools.partial(plan_each, commands), folder).succeeded()
    return {name: json.loads((outcome.folder / f"{name}.json").read_text()) for name in commands}


def name_of(launcher):
    return f"{launcher.parent.name}-{launcher.stem}"


def test_each_model_size_has_a_launcher_that_the_manual_lists_with_its_gpus():
    named = {re.search(r"hf-model: (\S+)", launcher.with_suffix(".yaml").read_text())[1] for launcher in LAUNCHERS}
    assert named == set(MODELS)
    manual = (EXAMPLES.parent / "docs/reference/launchers.md").read_text()
    for launcher in LAUNCHERS:
        assert re.search(rf"`{launcher.relative_to(EXAMPLES)}`[^|]*\| {hardware_of(launcher)[0]} \|", manual), launcher


def test_every_launcher_fits_its_stated_hardware(planned):
    assert {name: found["GiB"] for name, found in planned.items() if not found["fits"]} == {}


def test_every_launcher_that_cuts_its_model_passes_a_dry_run_at_true_size_without_padding_heads(planned):
    for name, found in ((name, found) for name, found in planned.items() if found["ranks"] > 1):
        sends = 0 if found["own forward"] else found["stages"] - 1  # Its layers run as one stage.
        assert (found["ranks_built"], len(found["sent"])) == (found["ranks"], sends), name
        assert not found["pads heads"], name
        # Without a family, nothing says what a tower's inputs look like.
        assert set(found["towers"].values()) == {found["has family"]}, name
    largest = planned["qwen3_vl-235b-a22b"]
    assert (largest["ranks_built"], largest["values"]) == (128, 235_670_022_896)
    assert largest["sent"] == [[1, 8192 // 2, 4096]] * 7


def test_every_pipeline_with_a_familys_towers_runs_them_on_all_stages(planned):
    pipelines = {
        name: one for name, one in planned.items() if one["stages"] > 1 and one["has family"] and one["towers"]
    }
    assert {"qwen2_5_vl-72b", "qwen3_vl-235b-a22b"} < pipelines.keys()
    assert [name for name, one in pipelines.items() if not one["on all stages"]] == []


def test_the_environment_and_then_the_command_line_override_the_file(tmp_path):
    environment = {"DATA": "my data/*.jsonl", "MODEL": "a/copy", "OUTPUT": "run 1"}
    nodes = {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "first-node"}
    ((torchrun, flags),) = commands_of(tmp_path, LAUNCHERS[0], "--lr", "3", "--save", "else", **environment, **nodes)
    args = as_args(parse_flags(flags))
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


def test_on_one_node_of_slurm_the_ranks_are_a_step_with_the_callers_gpus(tmp_path):
    script(tmp_path / "srun", 'shift 2; CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_STEP_ID=0 "$@"')
    python = script(tmp_path / "python", 'echo "$SLURM_STEP_ID $CUDA_VISIBLE_DEVICES ${SLURM_CPUS_PER_TASK:-all}"')
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": python, "CUDA_VISIBLE_DEVICES": "2,3"}
    environment |= {"SLURM_JOB_ID": "42", "SLURM_CPUS_PER_TASK": "4"}
    assert subprocess.check_output(["bash", LAUNCHERS[0]], env=environment, text=True) == "0 2,3 all\n"


def test_of_a_nodes_tasks_only_the_first_starts_ranks(tmp_path):
    step = {"SLURM_JOB_ID": "42", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}
    assert [len(commands_of(tmp_path, LAUNCHERS[0], SLURM_LOCALID=task, **step)) for task in "012"] == [1, 0, 0]
    with pytest.raises(subprocess.CalledProcessError):  # That task would see one GPU.
        commands_of(tmp_path, LAUNCHERS[0], SLURM_LOCALID="0", SLURM_GPUS_PER_TASK="1", **step)


@pytest.mark.parametrize("is_piped", [False, True], ids=["by-its-path", "from-stdin"])
def test_the_copy_that_sbatch_runs_finds_its_files_and_asks_for_a_signal(tmp_path, is_piped):
    script(tmp_path / "srun", 'shift 2; SLURM_STEP_ID=0 "$@"')
    (checkout := tmp_path / "a checkout").symlink_to(EXAMPLES.parent)
    slurm = {"SLURM_JOB_ID": "42", "SLURM_SUBMIT_DIR": str(checkout if is_piped else tmp_path)}
    for launcher in [*LAUNCHERS, EXAMPLES / "launch.sh"]:
        original = checkout / launcher.relative_to(EXAMPLES.parent)
        script(tmp_path / "scontrol", f"echo JobId=42; echo '   Command={'(null)' if is_piped else original} --lr 1'")
        (tmp_path / "slurm_script").write_text(text := launcher.read_text())
        config = [] if launcher in LAUNCHERS else [original.with_suffix(".yaml")]
        ((_, flags),) = commands_of(tmp_path, tmp_path / "slurm_script", *config, **slurm)
        assert flags[:2] == ["--config", str(original.with_suffix(".yaml"))]
        assert re.match(r"(#.*\n)+#SBATCH --signal=B:TERM@\d+ --requeue --open-mode=append\n", text), launcher


def test_the_batch_script_passes_sigterm_on_and_waits_for_its_step(tmp_path):
    script(
        tmp_path / "srun", "trap 'sleep 0.3; exit 7' USR1; sleep 0.3; echo up; for _ in $(seq 200); do sleep 0.1; done"
    )
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42"}
    with subprocess.Popen(["bash", LAUNCHERS[0]], env=environment, stdout=subprocess.PIPE) as batch:
        batch.stdout.readline()
        batch.terminate()
        assert batch.wait() == 7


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


@pytest.mark.parametrize("stage", ["stage1", "stage2", "images", "speech"])
def test_the_from_parts_stages_are_valid(stage):
    check_flags(parse_flags(["--config", str(EXAMPLES / f"from_parts/{stage}.yaml")]))
