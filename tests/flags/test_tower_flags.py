"""What the tower flags mean together, and what they refuse."""

import copy

import pytest

from megamm.data.towers.media_assignment import TowerOptions
from megamm.errors import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.hf.source import open_source
from megamm.models.architecture import Architecture
from megamm.models.lora.adapter import Factors, Lora
from megamm.objectives import Objective
from megamm.training.setup.towers import tower_options
from megamm.training.watching.summary import describe_towers

SEEN = frozenset(["image", "video"])
CACHED = "--tower-cache-gib 2"
ON_ALL = "on all stages, which each keep up to 2,048 MiB for them"
LORA = Lora({"model.visual.blocks.0.attn.qkv.weight": Factors(2, 2)})


def parsed(flags, freeze="", fsdp=False):
    config = parse_flags(f"--seq-length 8 --train-iters 1 --lr 1 {flags}".split())
    check_flags(config)
    return config.with_values(freeze=freeze.split(), use_torch_fsdp2=fsdp)


@pytest.fixture(scope="module")
def model(tiny):
    def build(name="qwen2_5_vl", lora=None, **tower):
        source = open_source(str(tiny(name)))
        config = copy.deepcopy(source.config)
        for key, value in tower.items():
            setattr(config.vision_config, key, value)
        architecture = Architecture(config, source.family, source.plan, lora=lora)
        return Objective(architecture=architecture, encoder=None, score=None)

    return build


@pytest.mark.parametrize(
    ("flags", "freeze", "options", "summary"),
    [
        ("", "", TowerOptions(), ""),
        ("--tower-batch 3", "", TowerOptions(False, 3), "3 micro-batches at once"),
        ("--balance-towers --tower-batch 1", "", TowerOptions(True, 1), "balanced over the data-parallel ranks"),
        (CACHED, "vision", TowerOptions(True, None, SEEN, True), "a whole step at once, cached in up to 2 GiB a rank"),
        (CACHED, "vision projector", TowerOptions(True, None, SEEN, False), "2 GiB a rank"),
    ],
)
def test_meaning(model, flags, freeze, options, summary):
    args = parsed(flags, freeze)
    assert tower_options(args, model()) == options
    described = describe_towers(args, model().architecture)
    assert described.endswith(summary) and bool(described) == bool(flags)


@pytest.mark.parametrize(
    ("name", "flags", "summary"),
    [
        ("qwen2_5_vl", "", ON_ALL),
        ("qwen2_5_vl", "--tower-placement first-stage", "on the first stage"),
        ("qwen2_5_vl", "--decoder-first-pipeline-num-layers 1", "on the first stage"),
        ("qwen2_5_vl", "--pipeline-model-parallel-layout Et|tttL", "on the first stage"),
        ("qwen2_5_vl", "--pipeline-model-parallel-layout E|t|tt|tL", ON_ALL),
        ("qwen2_5_vl", "--decoder-first-pipeline-num-layers 3", ON_ALL),
        ("mistral3", "", "on the first stage"),
        (
            "qwen2_5_vl",
            "--decoder-first-pipeline-num-layers 1 --tower-memory 9 --tower-batch 2",
            "on all stages, which each keep up to 9 MiB for them, 2 micro-batches at once",
        ),
        ("llama", "", ""),
    ],
)
def test_a_pipeline_has_the_towers_on_all_stages_unless_its_layers_make_room_for_them(model, name, flags, summary):
    config, objective = parsed(f"--pipeline-model-parallel-size 2 {flags}"), model(name)
    assert describe_towers(config, objective.architecture) == summary
    assert tower_options(config, objective).all_stages == ("all stages" in summary)


@pytest.mark.parametrize(
    "flags",
    [
        "--tower-memory 1 --tower-placement first-stage",
        "--tower-batch 0",
        "--tower-cache-gib nan",
        f"{CACHED} --no-balance-towers",
    ],
)
def test_bad_values_are_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        parsed(flags)


def test_what_could_be_stale_or_would_do_nothing_is_refused(model):
    for args, objective, remedy in [
        (parsed(CACHED), model(), "Add --freeze vision"),
        (parsed(CACHED), model(lora=LORA), "Keep LoRA off it"),
        (parsed(CACHED, "vision"), model("smolvlm", attention_dropout=0.1), "has dropout"),
        (parsed(CACHED, "vision", fsdp=True), model(), "Add the projector to --freeze"),
        (parsed("--balance-towers"), model("llama"), "has no tower"),
        (parsed("--tower-placement all-stages"), model("llama"), "has no tower"),
    ]:
        with pytest.raises(UserError, match=remedy):
            tower_options(args, objective)
