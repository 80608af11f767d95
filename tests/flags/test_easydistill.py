import json

import peft
import pytest

from megamm.commands.label import command
from megamm.commands.label.flags import parse_flags as parse_label_flags
from megamm.config.model import JOB_TARGETS
from megamm.errors import UserError
from megamm.flags.easydistill import read_job, training_settings
from megamm.flags.megatron_args import as_args
from megamm.flags.parser import parse_flags
from megamm.hf.source import open_source
from megamm.models.lora.targets import find_targets
from tests.support import oracle
from tests.support.conversations import chat
from tests.support.teachers import Student

JOB = {
    "job_type": "mmkd_white_box",
    "dataset": {"instruction_path": "in.json", "labeled_path": "my data.json", "logits_path": "top.json", "seed": 7},
    "inference": {"temperature": 0.3, "enforce_eager": True, "max_new_tokens": 3, "top_logits_num": 6},
    "distillation": {"kd_ratio": 0.25, "max_seq_length": 300, "distillation_type": "reverse_kld"},
    "models": {"teacher": "big", "student": "small"},
    "training": {
        "output_dir": "out",
        "num_train_epochs": 2.0,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "max_length": 200,
        "save_steps": 50,
        "learning_rate": 3e-5,
        "warmup_ratio": 0.2,
        "lr_scheduler_type": "cosine",
    },
}


def write_job(folder, **changes):
    job = {name: JOB[name] | change if isinstance(change, dict) else change for name, change in changes.items()}
    (folder / "job.json").write_text(json.dumps(JOB | job, indent="\t"))
    return folder / "job.json"


def test_a_white_box_job_becomes_training_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    job = write_job(tmp_path, training={"lora_rank": 8, "lora_alpha": 16, "lora_dropout": 0.1})
    assert training_settings(read_job(job)) == {
        **{"hf-model": "small", "train-data-path": ["my data.json"], "seed": 7, "train-epochs": 2},
        **{"teacher-logits": "top.json", "kd-ratio": 0.25, "kd-loss": "reverse-kl"},
        **{"lora-rank": 8, "lora-alpha": 16, "lora-dropout": 0.1, "lora-targets": [JOB_TARGETS]},
        **{"micro-batch-size": 2, "global-batch-size": 24, "no-packing": True},
        **{"seq-length": 300, "on-long-sample": "truncate"},
        **{"lr": 3e-5, "lr-warmup-fraction": 0.2, "lr-decay-style": "cosine", "weight-decay": 0},
        **{"export-hf": "out", "save": "out/checkpoints", "load": "out/checkpoints", "save-interval": 50},
    }


def test_a_black_box_job_is_a_config_and_the_command_line_wins(tmp_path):
    black_box = {"job_type": "mmkd_black_box_local", "distillation": None, "inference": None}
    training = {"max_steps": 9, "seed": 5.0, "warmup_steps": 2, "gradient_checkpointing": True, "report_to": []}
    job = write_job(tmp_path, **black_box, dataset={"logits_path": None}, training=training)
    args = as_args(parse_flags(["--config", str(job), "--lr", "1e-4"]))
    assert (args.hf_model, args.train_data_path, args.lr, args.packing) == ("small", ["my data.json"], 1e-4, False)
    assert (args.train_iters, args.train_epochs, args.lr_warmup_iters, args.lr_warmup_fraction) == (9, None, 2, None)
    assert (args.recompute_granularity, args.weight_decay, args.seq_length, args.seed) == ("full", 0, 200, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"job_type": "mmkd_rl_grounding"}, "job_type 'mmkd_rl_grounding' is not supported"),
        ({"job_type": "mmkd_black_box_local"}, "dataset.logits_path has no effect"),
        ({"training": {"learning_rat": 1}}, "training.learning_rat is not .* Did you mean training.learning_rate"),
        ({"training": {"deepspeed": "z3.json"}}, "training.deepspeed is not a supported key"),
        ({"training": {"fp16": True}}, "training.fp16 is true"),
        ({"training": {"num_train_epochs": 1.5}}, "training.num_train_epochs is 1.5"),
        ({"distillation": {"distillation_type": "kl"}}, "distillation.distillation_type is"),
        ({"models": {"student": None}}, "needs models.student"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=f"job.json: .*{message}"):
        parse_flags(["--config", str(write_job(tmp_path, **changes))])


def test_a_job_with_a_trailing_comma_is_not_taken_for_yaml(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(JOB)[:-1] + ",}")
    with pytest.raises(UserError, match="not valid JSON"):
        parse_flags(["--config", str(tmp_path / "job.json")])


def test_labelling_writes_where_training_with_the_same_job_reads(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.json").write_text(json.dumps([chat(question, "old")["messages"] for question in ("a", "the")]))
    job = write_job(tmp_path, models={"teacher": str(tiny("llava"))})
    command.run(["--config", str(job)])
    assert "without effect: inference.enforce_eager, inference.temperature" in capsys.readouterr().err
    settings = training_settings(read_job(job))
    tops = Student(tiny("llava"), *settings["train-data-path"]).read(tmp_path / settings["teacher-logits"])
    assert [top.ids.shape[1] for top in tops] == [6, 6]
    assert json.loads((tmp_path / "top.json/label.json").read_text())["settings"]["--bf16"] is True


def test_a_teacher_that_began_in_fp32_stays_in_it_and_a_server_has_no_dtype(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.json").write_text(json.dumps([chat("a", "old")["messages"]]))
    job = ["--config", str(write_job(tmp_path, models={"teacher": str(tiny("llava"))}))]
    command.run([*job, "--no-bf16"])
    command.run(job)
    assert "the teacher stays in fp32" in capsys.readouterr().err
    with pytest.raises(UserError, match="--bf16 was False"):
        command.run([*job, "--bf16"])
    inference = {"base_url": "http://127.0.0.1/v1", "top_logits_num": None}
    served = {"job_type": "mmkd_black_box_api", "distillation": None, "dataset": {"logits_path": None}}
    assert not parse_label_flags(["--config", str(write_job(tmp_path, **served, inference=inference))]).local.bf16


def test_lora_goes_where_peft_puts_it_for_the_six_projections(tiny, tmp_path):
    args = as_args(parse_flags(["--config", str(write_job(tmp_path, training={"lora_rank": 2}))]))
    found = find_targets(open_source(str(tiny("qwen2_5_vl"))).architecture, args.lora_targets, ())
    names = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"]
    adapted = peft.get_peft_model(oracle.load_model(tiny("qwen2_5_vl")), peft.LoraConfig(target_modules=names))
    assert found == [f"{name}.weight" for name in adapted.targeted_module_names]
    assert any("visual" in name for name in found)
