"""`megamm plan` answers from a config alone, and its figures are those of real ranks."""

import contextlib
import copy
import functools
import io
import json
import shlex
from unittest import mock

import pytest
from transformers import AutoConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionMLP

from benchmarks import plan_accuracy
from benchmarks.plan_accuracy import CP, EP, FULL, PP, SHARDED, TP, Meter, measured
from benchmarks.plan_models import MODELS, write_model
from megamm.commands.main import main
from megamm.commands.plan.meta_device import megatron_on_meta
from megamm.families.skeleton import DecoderSizes
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.models.stage import Stage
from megamm.parallel.tensor import TensorSharder
from megamm.training.setup.layout_rules import plan_stages
from megamm.training.setup.megatron_config import configure_megatron, set_connection_limit
from tests.support import tiny_models, tiny_omni
from tests.support.launch import launch, train, words
from tests.support.layouts import FIRST_STAGE, HALVES, HYBRID, OFFLOAD, TP_OVERLAP
from tests.support.oldest import missed_by_torch_2_11
from tests.support.own_forward import HAS_FSDP

LASTING = ("weights", "gradients", "optimizer")
INTERLEAVED = "--num-virtual-stages-per-pipeline-rank 2"
ONLY = "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"  # so that it tries no others
CUT = "--tensor-model-parallel-size 1 --context-parallel-size 1"
LATER = {"seq-length": 2048, "tensor-model-parallel-size": 1, "context-parallel-size": 2}
DRAFT = f"--gpus 1 --gpu-memory 80 --json --top 1 {ONLY} --no-packing --draft-layers 1 --draft-taps 2"
MUON, NARROW = "--bf16 --optimizer muon", "--use-precision-aware-optimizer --exp-avg-dtype bf16"
# The tiny models' sizes are odd, so tensor parallelism, FSDP and the optimizer's buckets all pad.
REAL = {  # model, ranks, flags
    "experts": ("qwen3_vl_moe", 4, f"{TP} {EP} {SHARDED} --overlap-grad-reduce --ddp-bucket-size 3000 {MUON}"),
    "tied": ("qwen3_vl", 4, f"{PP} {INTERLEAVED} {SHARDED} --freeze vision --ddp-pad-buckets-for-high-nccl-busbw"),
    "fsdp": ("qwen3_vl", 2, f"--use-torch-fsdp2 --bf16 --freeze vision --teacher-model {{qwen3_vl}} {NARROW}"),
    "lora": ("qwen3_vl", 1, "--lora-rank 3 --optimizer sgd --bf16 --grad-reduce-in-bf16"),
}
SEEING = ("idefics3", "smolvlm", "llava", "llava_onevision", "gemma3", "internvl", "qwen2_vl", "glm4v", "hunyuan_vl")
TOWERS = {name: ["vision"] for name in SEEING} | {"qwen2_5_omni": ["vision", "audio"]}
ANSWERED = {
    "plain": ("qwen3_vl", f"--gpus 1 --gpu-memory 80 --seq-length 4096 --json {ONLY}"),
    "fixed": ("qwen3_vl", f"--gpus 1 --gpu-memory 80 --seq-length 4096 --json {ONLY} --fixed-shapes --loss-memory 1"),
    "open": ("qwen3_vl_moe", "--gpus 4 --gpu-memory 80 --top 1000 --json"),
    "tight": ("qwen3_vl", "--gpus 2 --gpu-memory 80 --top 1000 --json --headroom 0.99993 --media-spread 0"),
    "too small": ("qwen3_vl", f"--gpus 2 --gpu-memory 0.0001 {PP}"),
    "table": ("qwen3_vl", f"--gpus 4 --gpu-memory 80 {TP} {CP} {FULL} --sequence-parallel --dry-run"),
    "draft": ("qwen3_vl", f"--gpus 4 {PP} {CP} --draft-layers 1 --draft-taps 2 --dry-run --json"),
    "teacher": ("qwen3_vl", f"--gpus 4 {TP} {PP} {INTERLEAVED} --teacher-model {{qwen3_vl_moe}} --dry-run --json"),
    **{f"{n} anchors": ("qwen3_vl", f"{DRAFT} --draft-anchors {n}") for n in (128, 10_000)},
    "overlap": ("qwen3_vl_moe", f"--gpus 2 --gpu-memory 80 {TP} {EP} {TP_OVERLAP} {HALVES} {OFFLOAD} --dry-run"),
    "schedule": ("qwen3_vl", f"--gpus 4 --gpu-memory 80 --top 99 --json {CUT} --step-batch-size-schedule=0:2,1K:8"),
    "dry schedule": ("qwen3_vl", "--gpus 2 --dry-run --step-batch-size-schedule=0:2,1K:8"),
    "stage": (
        "qwen3_vl",
        "--gpus 4 --gpu-memory 80 --top 1 --train-iters 9 --train-stages {stages} --train-stage 2",
    ),
    "no shared experts": ("qwen3_vl_moe", f"--gpus 2 --gpu-memory 80 {EP} --moe-shared-expert-overlap"),
    "no TP": ("olmo2", "--gpus 2 --gpu-memory 80 --top 1000 --json"),
    "own TP": ("olmo2", f"--gpus 2 --gpu-memory 80 --json {TP}"),
    "own forward": ("qwen3_vl_moe", "--own-forward --gpus 4 --gpu-memory 80 --seq-length 2048 --top 1000 --json"),
    "reference": ("qwen3_vl", f"--gpus 1 --gpu-memory 80 --task preference {ONLY}"),
    "inferred": ("mistral3", "--gpus 1 --dry-run"),
    "narrow projector": ("narrow projector", "--gpus 1 --dry-run"),
    "odd heads": ("odd heads", "--gpus 1 --dry-run"),
    **{name: (name, "--gpus 1 --seq-length 32 --dry-run --json") for name in TOWERS},
    "fsdp-ep": ("qwen3_vl_moe", f"--gpus 16 {EP} {HYBRID} --lora-rank 2 --lora-targets experts --dry-run --json"),
    "hybrid": ("qwen3_vl", "--gpus 4 --use-torch-fsdp2 --num-distributed-optimizer-instances 2 --dry-run --json"),
}
REFUSED = {
    "--gpus 2": "--gpu-memory is required",
    "--gpu-memory 80": "--gpus",
    "--gpus 2 --gpu-memory 80 --timeline train.jsonl": "--timeline is train.jsonl. It must be an HTML file",
    "--gpus 2 --dry-run --timeline step.html": "--timeline needs --gpu-memory",
    "--gpus 2 --gpu-memory 80 --timeline /dev/null/step.html": "cannot be written",
    "--gpus 2 --gpu-memory 80 --step-batch-size-schedule=0:8,1K:4": "Give --global-batch-size 8 in its place",
    f"--gpus 2 --gpu-memory 80 {ONLY} --step-batch-size-schedule=0:3,1K:4": "has steps of 3 pack(s)",
    "--gpus 2 --gpu-memory 80 --train-stages {stages}": "Choose it, as with --train-stage 1",
    "--gpus 2 --gpu-memory nan": "--gpu-memory is nan",
    "--gpus 2 --gpu-memory 80 --media-share 1": "--media-share is 1.0",
    "--gpus 2 --gpu-memory 80 --samples-per-pack 200": "too short for 200",
    "--gpus 2 --gpu-memory 80 --samples-per-pack 2 --no-packing": "contradicts --no-packing",
    "--gpus 2 --gpu-memory 80 --freze vision": "Did you mean --freeze",
    f"--gpus 3 --gpu-memory 80 {TP}": "does not divide the 3 rank(s)",
    f"--gpus 2 --gpu-memory 80 {EP}": "needs a mixture of experts",
}
FAULTS = {  # what is broken, and how the dry run must say so
    "pieces": (lambda: mock.patch.object(Stage, "is_original", lambda *_: True), "do not cover it exactly once"),
    "vocabulary": (
        lambda: mock.patch.object(TensorSharder, "_share", lambda self, size: size // self.group.size()),
        "do not cover it exactly once",
    ),
    "streams": (lambda: mock.patch.object(Stage, "input_shapes", lambda *_: {"x": (1, 2, 3)}), "{'x': (1, 2, 3)}"),
}
READS_VALUES = {"item": lambda x: x.sum().item(), "nonzero": lambda x: x.nonzero()}


def tower_that_reads(read):
    return mock.patch.object(Qwen3VLVisionMLP, "forward", lambda self, x: (read(x), x)[1])


def answer_all(commands, folder):
    """In one process. Each answer is (what it printed, the message that it exited with)."""
    answers = {}
    for name, flags in commands.items():
        fault = FAULTS[name][0]() if name in FAULTS else contextlib.nullcontext()
        fault = tower_that_reads(READS_VALUES[name]) if name in READS_VALUES else fault
        with contextlib.redirect_stdout(io.StringIO()) as output, fault:
            try:
                ending = main(["plan", *flags])
            except SystemExit as error:
                ending = error.code
        answers[name] = output.getvalue(), ending
    (folder / "answers.json").write_text(json.dumps(answers))


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Folders that hold nothing but a config.json."""
    builders = tiny_models.BUILDERS | tiny_omni.BUILDERS
    made = {name: builders[name]()[0] for name in ("qwen3_vl", "qwen3_vl_moe", "mistral3", *TOWERS)}
    # It normalises the queries of all heads together, which tensor parallelism cannot cut.
    made["olmo2"] = AutoConfig.for_model("olmo2", hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
    for name, change in {"narrow projector": {"out_hidden_size": 4}, "odd heads": {"num_heads": 3}}.items():
        made[name] = copy.deepcopy(made["qwen3_vl"])
        made[name].vision_config.update(change)
    folders = {name: tmp_path_factory.mktemp("config") for name in made}
    for name, config in made.items():
        config.save_pretrained(folders[name])
    return folders


@pytest.fixture(scope="module")
def answers(tmp_path_factory, configs):
    cases = {
        name: (model, f"--gpus {n} --gpu-memory 80 --json --top 1 {ONLY} {x}") for name, (model, n, x) in REAL.items()
    }
    cases |= ANSWERED | {flags: ("qwen3_vl", flags) for flags in REFUSED}
    cases |= dict.fromkeys(FAULTS, ("qwen3_vl", f"--gpus 4 {TP} {PP} --dry-run"))
    cases |= dict.fromkeys(READS_VALUES, ("qwen3_vl", "--gpus 1 --dry-run --json"))
    stages = shlex.quote(json.dumps({5: LATER}))
    commands = {
        name: words("--hf-model", configs[model], "--seq-length 256", flags.format(stages=stages, **configs))
        for name, (model, flags) in cases.items()
    }
    outcome = launch(functools.partial(answer_all, commands), tmp_path_factory.mktemp("plans")).succeeded()
    return json.loads((outcome.folder / "answers.json").read_text())


def plan_of(answers, name):
    output, ending = answers[name]
    assert ending is None, ending
    return json.loads(output)


@pytest.mark.parametrize("name", REAL)
def test_weights_gradients_and_optimizer_state_are_the_bytes_that_real_ranks_hold(tmp_path, tiny, data, answers, name):
    (model, ranks, flags), plan = REAL[name], plan_of(answers, name)["given"]
    run = "--hf-model", tiny(model), "--train-data-path", data, "--seq-length 256 --train-iters 1 --lr 1e-3"
    layout = flags.format(qwen3_vl=tiny("qwen3_vl")), *plan["flags"], "--num-workers 0"
    train(tmp_path, *run, *layout, ranks=ranks, callbacks=[Meter(tmp_path)]).succeeded()
    for planned, held in zip(plan["stages"], measured(tmp_path), strict=True):
        assert {key: planned[key] for key in LASTING} == {key: held[key] for key in LASTING}


def planned_and_measured(tmp_path, model, ranks, layout):
    flags = plan_accuracy.flags_of(model, write_model(model, tmp_path / "model"), ranks, layout)
    planning = launch(functools.partial(plan_accuracy.predict, model, flags, ranks), tmp_path).succeeded()
    training = launch(functools.partial(plan_accuracy.train, model, flags), tmp_path, ranks=ranks).succeeded()
    return json.loads((planning.folder / "planned.json").read_text()), measured(training.folder)


def test_the_total_and_the_traffic_are_near_those_of_real_ranks(tmp_path):
    model = MODELS["dense"]._replace(text=MODELS["dense"].text | {"num_hidden_layers": 4})
    plan, stages = planned_and_measured(tmp_path, model, 2, f"{PP} {FIRST_STAGE} --global-batch-size 2")
    for planned, real in zip(plan["stages"], stages, strict=True):
        assert sum(planned[key] for key in LASTING) < 0.6 * real["total"], "or activations would not matter"
        assert planned["total"] == pytest.approx(real["total"], rel=0.15)
    assert sum(plan["sent_bytes"].values()) == pytest.approx(max(real["sent"] for real in stages), rel=0.01)
    assert plan["bubble"] == pytest.approx(1 / 3)


def test_the_total_with_the_towers_on_all_stages_is_near_that_of_real_ranks(tmp_path):
    model = MODELS["dense"]._replace(text=MODELS["dense"].text | {"num_hidden_layers": 2})
    plan, stages = planned_and_measured(tmp_path, model, 2, f"{PP} --global-batch-size 2")
    for planned, real in zip(plan["stages"], stages, strict=True):
        assert planned["towers"] > 0.15 * real["total"], "or their share would not matter"
        assert planned["total"] == pytest.approx(real["total"], rel=0.1)


def test_the_total_with_offloaded_activations_is_near_that_of_a_real_rank(tmp_path):
    model = MODELS["dense"]._replace(text=MODELS["dense"].text | {"num_hidden_layers": 5})
    plan, (real,) = planned_and_measured(tmp_path, model, 1, f"{plan_accuracy.OFFLOAD} --global-batch-size 1")
    assert plan["memory_bytes"]["offloaded"] > 0.4 * real["total"], "or it would not matter"
    assert plan["memory_bytes"]["total"] == pytest.approx(real["total"], rel=0.1)


def test_the_traffic_of_a_mixture_of_experts_is_that_of_real_ranks(tmp_path):
    """Any one kind of exchange is several times the tolerance."""
    model = MODELS["experts"]
    text = model.text | {"num_hidden_layers": 2, "vocab_size": 64, "num_experts_per_tok": 4}
    model = model._replace(
        text=text, tower=model.tower | {"depth": 2}, samples=2, length=128, media=32, image=(128, 256)
    )
    plan, (real,) = planned_and_measured(tmp_path, model, 4, f"{TP} {EP} {SHARDED} --global-batch-size 4")
    assert sum(plan["sent_bytes"].values()) == pytest.approx(real["sent"], rel=0.01)
    # Micro-batches, layers, out and back, both passes; a rank's tokens, their experts, half of them away; bytes.
    assert plan["sent_bytes"]["expert"] == 2 * 2 * 2 * 2 * 128 * 4 // 2 * 256 * 4


def test_the_state_and_the_traffic_of_sharded_experts_are_those_of_real_ranks(tmp_path):
    model = MODELS["experts"]
    text = model.text | {"num_hidden_layers": 2, "vocab_size": 64}
    model = model._replace(
        text=text, tower=model.tower | {"depth": 2}, samples=1, length=64, media=32, image=(128, 256)
    )
    layout = f"{EP} {HYBRID} --expert-num-distributed-optimizer-instances 1 --global-batch-size 8"
    plan, (real,) = planned_and_measured(tmp_path, model, 4, layout)
    assert {key: plan["stages"][0][key] for key in LASTING} == {key: real[key] for key in LASTING}
    with missed_by_torch_2_11("reduces the root's gradients across replicas in every micro-batch"):
        assert sum(plan["sent_bytes"].values()) == pytest.approx(real["sent"], rel=0.01)


def test_a_models_own_forward_holds_and_sends_what_is_planned_under_tp_and_cp(tmp_path):
    model = MODELS["experts"]
    text = model.text | {"num_hidden_layers": 3, "vocab_size": 64}
    model = model._replace(text=text, tower=model.tower | {"depth": 2}, samples=2, media=32, image=(128, 256))
    layout = f"--own-forward {TP} {CP} {SHARDED} --global-batch-size 1"
    plan, (real,) = planned_and_measured(tmp_path, model, 4, layout)
    assert {key: plan["memory_bytes"][key] for key in LASTING} == {key: real[key] for key in LASTING}
    assert plan["memory_bytes"]["total"] == pytest.approx(real["total"], rel=0.15)
    assert sum(plan["sent_bytes"].values()) == pytest.approx(real["sent"], rel=0.01)


def accept_all(layouts, config, folder):
    for layout in layouts:
        with megatron_on_meta(4):
            args = parse_flags(["--seq-length", "256", "--train-iters", "9", "--lr", "1", *layout["flags"]])
            check_flags(args)
            set_connection_limit(args)
            args, stages = plan_stages(args, sizes := DecoderSizes.of(config))
            configure_megatron(args, sizes, stages, train_iters=9, eval_iters=0)
            assert stages == layout["layers"]


def test_every_kind_of_layout_is_listed_fastest_first_with_flags_that_training_accepts(tmp_path, tiny, answers):
    plan = plan_of(answers, "open")
    layouts = plan["layouts"]
    assert len(layouts) == plan["considered"]
    assert [round(one["seconds"], 9) for one in layouts] == sorted(round(one["seconds"], 9) for one in layouts)
    pasted = {flag for one in layouts for flag in one["flags"]}
    assert {flag.split()[0] for flag in (TP, PP, EP, FULL, SHARDED, INTERLEAVED, "--use-torch-fsdp2")} <= pasted
    config = AutoConfig.from_pretrained(tiny("qwen3_vl_moe"))
    launch(functools.partial(accept_all, layouts[::4], config), tmp_path).succeeded()


def test_fixed_shapes_cost_a_full_pack_nothing_and_a_budget_bounds_the_loss(answers):
    plain, fixed = (plan_of(answers, name)["given"]["memory_bytes"] for name in ("plain", "fixed"))
    assert fixed["decoder"] == plain["decoder"]
    assert fixed["loss"] < plain["loss"]


def test_more_anchors_than_a_reply_has_tokens_change_no_figure_of_a_draft(answers):
    assert plan_of(answers, "128 anchors")["given"] == plan_of(answers, "10000 anchors")["given"]


def test_only_the_layouts_that_fit_are_listed(answers):
    plan = plan_of(answers, "tight")
    assert 0 < len(plan["layouts"]) < plan["considered"]
    assert all(stage["total"] <= plan["usable_bytes"] for one in plan["layouts"] for stage in one["stages"])


def test_if_nothing_fits_it_fails_with_the_figures_of_the_given_layout_and_of_the_smallest(answers):
    output, ending = answers["too small"]
    assert "no layout fits: the smallest needs" in ending
    assert "As given, it does not fit: TP 1, PP 2 (layers 2+2)" in output and "none fits" in output


def test_layout_flags_that_are_given_stay_in_every_line_to_paste(answers):
    output, ending = answers["table"]
    lines = output.partition("The flags to paste:\n")[2].partition("\n\n")[0].splitlines()
    assert ending is None and "As given, it fits" in output and "exactly once" in output
    assert len(lines) == 2 and all(flag in line for line in lines for flag in (TP, CP, FULL))


def test_a_layout_takes_every_size_of_a_schedule_and_its_flags_leave_the_schedule_in_force(answers):
    layouts = plan_of(answers, "schedule")["layouts"]
    # A step of 2 packs has too few for 4 replicas, and for 2 replicas that interleave.
    assert {(one["dp"], len(one["layers"]), one["micro_batches"]) for one in layouts} == {(1, 4, 8), (2, 2, 4)}
    assert not any("--global-batch-size" in one["flags"] for one in layouts)
    assert answers["dry schedule"][1] is None


def test_a_later_stage_is_planned_with_its_own_flags_and_gets_a_layout_that_it_can_take(answers):
    output, ending = answers["stage"]
    assert ending is None and "in stage 2 of --train-stages, 4 pack(s) of 2,048 tokens" in output
    pasted = json.loads(output.partition("to paste under step 5 of --train-stages:\n   1")[2])
    run = ["--train-iters", "9", "--train-stages", json.dumps({5: pasted}), "--train-stage", "2"]
    parallel = parse_flags(run).parallel
    assert (parallel.cp, [parallel.cp_comm_type]) == (2, pasted["cp-comm-type"])


@pytest.mark.parametrize(
    ("name", "ranks", "sends"), [("draft", 2, 1), ("teacher", 4, 3), ("hybrid", 2, 0), ("fsdp-ep", 8, 0)]
)
def test_a_dry_run_builds_the_ranks_that_differ_and_passes_a_batch_down_the_pipeline(answers, name, ranks, sends):
    result = plan_of(answers, name)["dry_run"]
    assert (result["ranks_built"], len(result["sent"])) == (ranks, sends)


def test_hidden_transfers_are_planned_and_run_dry_or_refused_by_name(answers):
    output, ending = answers["overlap"]
    assert ending is None and "As given, it fits" in output and "exactly once" in output
    assert "--moe-shared-expert-overlap needs shared experts" in answers["no shared experts"][1]


def test_a_dry_run_runs_each_tower_or_says_that_it_did_not(answers):
    for name, towers in (TOWERS | {"teacher": ["vision", "teacher's vision"]}).items():
        assert plan_of(answers, name)["dry_run"]["towers"] == dict.fromkeys(towers, True), name
    assert "The vision tower and its projector ran" in answers["table"][0]
    assert "The vision tower and its projector were built, and NOT run" in answers["inferred"][0]
    for name in READS_VALUES:
        assert plan_of(answers, name)["dry_run"]["towers"] == {"vision": False}, name


def test_a_dry_run_finds_sizes_that_do_not_fit_in_a_tower_or_its_projector(answers):
    assert "its features are 4 wide, and the decoder takes" in answers["narrow projector"][1]
    assert "the vision tower or its projector fails" in answers["odd heads"][1]


def test_a_model_that_takes_no_tensor_parallelism_is_planned_without_it(answers):
    plan = plan_of(answers, "no TP")
    assert {(one["tp"], one["pp"]) for one in plan["layouts"]} == {(1, 1), (1, 2)}
    assert len(plan["layouts"]) == plan["considered"]
    assert plan_of(answers, "own TP")["given"]["tp"] == 2, "as given, it trains through its own forward"


def test_a_models_own_forward_is_planned_in_the_layouts_that_it_takes(answers):
    layouts = plan_of(answers, "own forward")["layouts"]
    cuts = {tuple(axis for axis in ("tp", "cp", "ep") if one[axis] > 1) for one in layouts}
    assert cuts == {(), ("tp",), ("cp",), ("ep",), ("tp", "cp"), ("tp", "ep"), ("cp", "ep"), ("tp", "cp", "ep")}
    assert not any("--sequence-parallel" in one["flags"] for one in layouts)
    assert any("--use-torch-fsdp2" in one["flags"] for one in layouts) == HAS_FSDP


def test_the_table_calls_a_reference_model_by_its_name(answers):
    output, ending = answers["reference"]
    assert ending is None and output.count("optimizer reference decoder") == 2 and "teacher" not in output


@pytest.mark.parametrize("fault", FAULTS)
def test_a_dry_run_finds_a_fault(answers, fault):
    assert FAULTS[fault][1] in answers[fault][1]


@pytest.mark.parametrize("flags", REFUSED)
def test_bad_input_is_refused_by_name(answers, flags):
    output, ending = answers[flags]
    assert not output and ending.startswith("error: ") and REFUSED[flags] in ending
