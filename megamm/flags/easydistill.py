"""Translates one of EasyDistill's JSON job configs into flags: for training, or for `megamm label`."""

import difflib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megamm.config.model import JOB_TARGETS
from megamm.errors import UserError
from megamm.flags.megatron_parser import is_first_reading

Job = dict[str, Any]  # by "section.key"
Translate = Callable[[Job], dict[str, Any]]  # to flag names and values

_WHITE_BOX, _LOCAL, _API = "mmkd_white_box", "mmkd_black_box_local", "mmkd_black_box_api"
_TRAINING = {
    "models.student": "hf-model",
    "dataset.labeled_path": "train-data-path",
    "dataset.logits_path": "teacher-logits",
    "dataset.seed": "seed",
    "distillation.kd_ratio": "kd-ratio",
    "training.output_dir": "export-hf",
    "training.seed": "seed",
    "training.per_device_train_batch_size": "micro-batch-size",
    "training.logging_steps": "log-interval",
    "training.logging_dir": "tensorboard-dir",
    "training.learning_rate": "lr",
    "training.weight_decay": "weight-decay",
    "training.adam_beta1": "adam-beta1",
    "training.adam_beta2": "adam-beta2",
    "training.adam_epsilon": "adam-eps",
    "training.max_grad_norm": "clip-grad",
    "training.save_total_limit": "keep-last-checkpoints",
    "training.dataloader_num_workers": "num-workers",
    "training.bf16": "bf16",
    "training.lora_rank": "lora-rank",
    "training.lora_alpha": "lora-alpha",
    "training.lora_dropout": "lora-dropout",
}
_LABELLING = {
    "dataset.instruction_path": "data-path",
    "dataset.labeled_path": "replies-file",
    "models.teacher": "teacher-model",
    "inference.base_url": "teacher-url",
    "inference.api_key": "api-key",
    "inference.system_prompt": "system-prompt",
    "inference.max_new_tokens": "max-new-tokens",
    "inference.max_model_len": "seq-length",
    "inference.trust_remote_code": "trust-remote-code",
    "inference.top_logits_num": "top-k",
}
# Keys whose value is one of a few, with the settings that each value stands for.
_CHOICES: dict[str, dict[Any, dict[str, Any]]] = {
    "distillation.distillation_type": {f"{way}_kld": {"kd-loss": f"{way}-kl"} for way in ("forward", "reverse")},
    "training.lr_scheduler_type": {
        "linear": {"lr-decay-style": "linear"},
        "cosine": {"lr-decay-style": "cosine"},
        "constant": {"lr-decay-style": "constant"},
        "constant_with_warmup": {"lr-decay-style": "constant"},
    },
    "training.gradient_checkpointing": {True: {"recompute-granularity": "full"}, False: {}},
    "training.optim": {"adamw_torch": {}, "adamw_torch_fused": {}},
    "training.save_strategy": {"steps": {}, "no": {}},
    "training.logging_strategy": {"steps": {}},
    "training.report_to": {"none": {}},
    "training.eval_strategy": {"no": {}},
    "training.fp16": {False: {}},
    "training.packing": {False: {}},
    "training.remove_unused_columns": {False: {}},
}
_LENGTHS = ("training.max_length", "training.max_seq_length", "distillation.max_seq_length")
_COUNTS = ("num_train_epochs", "max_steps", "gradient_accumulation_steps", "save_steps", "warmup_steps", "warmup_ratio")
# These tune vLLM, or sample among the one likeliest token that EasyDistill allows.
_VLLM = ("enable_chunked_prefill", "gpu_memory_utilization", "enforce_eager", "temperature", "seed")
_WITHOUT_EFFECT = [f"inference.{key}" for key in _VLLM]
_KNOWN = {"job_type", *_TRAINING, *_LABELLING, *_CHOICES, *_LENGTHS, *_WITHOUT_EFFECT}
_KNOWN |= {f"training.{key}" for key in _COUNTS}
# Those of the trainer that EasyDistill runs, where megamm's differ.
_DEFAULTS = {
    "dataset.seed": 42,
    "training.per_device_train_batch_size": 8,
    "training.learning_rate": 2e-5,
    "training.weight_decay": 0,
    "training.lr_scheduler_type": "linear",
}


def read_job(path: Path) -> Job | None:
    """Returns the job, or None if the file is no such config. It refuses a key that no command can honour."""
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if '"job_type"' in error.doc:  # YAML would take some of these, and then find no flag in it
            raise UserError(f"it is not valid JSON ({error}). Fix it.") from None
        return None
    except (OSError, ValueError):
        return None
    if not isinstance(content, dict) or "job_type" not in content:
        return None
    job: Job = {}
    for name, section in content.items():
        job |= {f"{name}.{key}": v for key, v in section.items()} if isinstance(section, dict) else {name: section}
    kind = job["job_type"]
    if kind not in (_WHITE_BOX, _LOCAL, _API):
        raise UserError(f"job_type {kind!r} is not supported. Use {_WHITE_BOX}, {_LOCAL} or {_API}.")
    job = {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in job.items() if v is not None}
    for key in job:
        if key not in _KNOWN:
            close = difflib.get_close_matches(key, _KNOWN, 1, cutoff=0.9)
            remedy = f"Did you mean {close[0]}?" if close else "Remove it. docs/reference/other-flags.md has the keys."
            raise UserError(f"{key} is not a supported key. {remedy}")
        is_white_box = key.startswith("distillation.") or key in ("dataset.logits_path", "inference.top_logits_num")
        if is_white_box and kind != _WHITE_BOX:
            raise UserError(f"{key} has no effect in a job of type {kind}. Remove it, or use {_WHITE_BOX}.")
    return job


def training_settings(job: Job) -> dict[str, Any]:
    _require(job, "models.student", "dataset.labeled_path")
    if job["job_type"] == _WHITE_BOX:
        _require(job, "dataset.logits_path", "distillation.kd_ratio")
    job = _DEFAULTS | job
    settings = {flag: job[key] for key, flag in _TRAINING.items() if key in job}
    settings["train-data-path"] = [job["dataset.labeled_path"]]
    if "training.lora_rank" in job:
        settings["lora-targets"] = [JOB_TARGETS]
    for key in (key for key in _CHOICES if key in job):
        value = "none" if job[key] == [] else job[key]
        if not isinstance(value, str | bool) or value not in _CHOICES[key]:
            allowed = " or ".join(map(json.dumps, _CHOICES[key]))
            raise UserError(f"{key} is {json.dumps(job[key])}, which is not supported. Use {allowed}.")
        settings |= _CHOICES[key][value]

    # Without packing, a batch counts conversations, as it does there.
    batch = _whole(job, "training.per_device_train_batch_size") * _whole(job, "training.gradient_accumulation_steps")
    settings |= {"no-packing": True, "global-batch-size": batch * int(os.environ.get("WORLD_SIZE", 1))}
    length = max((_whole(job, key) for key in _LENGTHS if key in job), default=1024)
    settings |= {"seq-length": length, "on-long-sample": "truncate"}
    if job.get("training.max_steps", -1) == -1:
        settings["train-epochs"] = _whole(job, "training.num_train_epochs", 3)
    else:
        settings["train-iters"] = _whole(job, "training.max_steps")
    warmup = _number(job, "training.warmup_steps") or _number(job, "training.warmup_ratio")
    if warmup and job["training.lr_scheduler_type"] != "constant":
        settings["lr-warmup-fraction" if warmup < 1 else "lr-warmup-iters"] = warmup if warmup < 1 else int(warmup)
    if "training.output_dir" in job and job.get("training.save_strategy") != "no":
        folder = str(Path(str(job["training.output_dir"])) / "checkpoints")
        settings |= {"save": folder, "load": folder, "save-interval": _whole(job, "training.save_steps", 500)}
    return settings


def labelling_settings(job: Job) -> dict[str, Any]:
    """Returns the flags of `megamm label`, with the outputs where training with the same config looks for them."""
    kind = job["job_type"]
    _require(job, "dataset.instruction_path", "dataset.labeled_path")
    _require(job, "inference.base_url" if kind == _API else "models.teacher")
    if kind == _WHITE_BOX:
        _require(job, "dataset.logits_path", "inference.top_logits_num")
    settings = {flag: job[key] for key, flag in _LABELLING.items() if job.get(key, "") != ""}
    settings["data-path"] = [job["dataset.instruction_path"]]
    settings["bf16"] = True  # vLLM runs a teacher in the half precision that it is published in.
    idle = [key for key in _WITHOUT_EFFECT if key in job]
    if idle and os.environ.get("RANK", "0") == "0" and not is_first_reading():
        print(f"notice: replies are greedy and vLLM is not run, so without effect: {', '.join(idle)}", file=sys.stderr)
    output = job.get("dataset.logits_path") or f"{job['dataset.labeled_path']}.label"
    return {**settings, "generate": True, "output": output}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise UserError(f"{repeated[0]} is set twice. Keep one.")
    return dict(pairs)


def _require(job: Job, *keys: str) -> None:
    if missing := [key for key in keys if key not in job]:
        raise UserError(f"a job of type {job['job_type']} needs {missing[0]}. Add it.")


def _number(job: Job, key: str, default: int = 0) -> float:
    value = job.get(key, default)
    if type(value) not in (int, float) or not 0 <= value < float("inf"):
        raise UserError(f"{key} is {json.dumps(value)}. Give a number, 0 or more.")
    return value


def _whole(job: Job, key: str, default: int = 1) -> int:
    value = _number(job, key, default)
    if value < 1 or value % 1:
        raise UserError(f"{key} is {value}. Give a whole number above 0.")
    return int(value)
