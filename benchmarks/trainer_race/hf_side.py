"""HF Trainer or TRL's SFTTrainer, with fused AdamW, as a careful user would set them up."""

import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import torch._inductor.config
import transformers as tf
from PIL import Image

from benchmarks.trainer_race import workload
from benchmarks.trainer_race.protocol import DEFAULTS, Setting, Side, Task
from megamm.kernels.cpu_library import mkl_is_held_back
from megamm.kernels.host_memory import reuse_freed_pages

_VARIANTS = 64  # of a compiled layer
_PER_TOKEN = {"input_ids": 0, "labels": -100, "attention_mask": 0, "mm_token_type_ids": 0}  # with their padding


def encode(processor: Any, row: dict, folder: Path) -> dict[str, torch.Tensor]:
    shown = [{"type": "image", "image": Image.open(folder / name).convert("RGB")} for name in row["images"]]
    messages = [
        {"role": message["role"], "content": [*before, {"type": "text", "text": message["content"]}]}
        for message, before in zip(row["messages"], (shown, []), strict=True)
    ]
    inputs = dict(processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt"))
    prompt = processor.apply_chat_template(messages[:1], add_generation_prompt=True)
    reply = processor.tokenizer(processor.apply_chat_template(messages)[len(prompt) :], add_special_tokens=False)
    labels, supervised = torch.full_like(inputs["input_ids"], -100), slice(-len(reply["input_ids"]), -1)
    labels[0, supervised] = inputs["input_ids"][0, supervised]  # not the newline after the end token
    return {**inputs, "labels": labels}


def collate(samples: list[dict[str, torch.Tensor]], padding_free: bool, backbone: Any) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name in {name for sample in samples for name in sample}:
        parts = [sample[name] for sample in samples if name in sample]
        if name not in _PER_TOKEN:
            batch[name] = torch.cat(parts)  # no padding tiles
        elif not padding_free:
            batch[name] = torch.nn.utils.rnn.pad_sequence([part[0] for part in parts], True, _PER_TOKEN[name])
        elif name != "attention_mask":
            batch[name] = torch.cat(parts, 1)
    if padding_free:
        batch["position_ids"] = torch.cat([positions(sample, backbone) for sample in samples], -1)
    return {**batch, "use_cache": False}


def positions(sample: dict[str, torch.Tensor], backbone: Any) -> torch.Tensor:
    """Where they start again, transformers sees a new sample. M-RoPE's three axes come after that one."""
    plain = torch.arange(sample["input_ids"].shape[1])[None]
    if not hasattr(backbone, "get_rope_index"):
        return plain
    axes, _ = backbone.get_rope_index(sample["input_ids"], sample["mm_token_type_ids"], sample.get("image_grid_thw"))
    return torch.cat([plain[None], axes])


def load_model(task: Task) -> Any:
    """Its weights stay fp32 under autocast, as megamm's masters do. What is frozen needs none."""
    options = {"attn_implementation": "sdpa", "use_kernels": False}  # or, on a GPU, it would fetch some from the Hub
    model = tf.AutoModelForImageTextToText.from_pretrained(task.model, dtype=torch.float32, **options)
    # Qwen3-VL says no, though its loss takes a step's token count. Trainer would then average the micro-batches' means.
    model.accepts_loss_kwargs = True
    for name, parameter in model.named_parameters():
        if task.freezes_tower and ("vision_model." in name or ("visual." in name and "merger" not in name)):
            parameter.requires_grad = False
    if task.adapter:
        model = peft.PeftModel.from_pretrained(model, task.adapter, is_trainable=True)
    narrow_frozen_weights(model, task)
    return model


def narrow_frozen_weights(model: Any, task: Task) -> None:
    for parameter in model.parameters():
        if task.bf16 and not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()


def compile_layers(model: Any, whole: bool = False) -> None:
    """All layers of a kind share their code, which compiles in a fraction of a whole model's time.

    With `whole`, a layer that does not make one graph is an error.
    """
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._dynamo.config.recompile_limit = _VARIANTS
    for module in model.modules():
        if isinstance(module, tf.GradientCheckpointingLayer):
            module.compile(fullgraph=whole)


def tune_process(task: Task, setting: Setting) -> None:
    """Gives an opponent what megamm has learnt of a CPU, as far as that takes no change to the trainer or the model."""
    if "compiled" in setting.options and task.adapter and task.bf16:
        # Without it, the loss of compiled peft layers is 2% from that of fp32 within three steps.
        torch._inductor.config.emulate_precision_casts = True
    if "tuned" in setting.options:
        reuse_freed_pages()
        if mkl_is_held_back():
            onednn: Any = torch.backends.mkldnn
            onednn.matmul.fp32_precision = "bf16"  # See `fp32_on_onednn`: it rounds nothing here.


def rows_in_steps(side: Side, processor: Any) -> tuple[list[dict], list[int], Any]:
    """Returns the rows, the order to take them in, and a trainer's callback that reports each step."""
    task = side.task
    folder, lines = Path(task.data).parent, Path(task.data).read_text().splitlines()
    rows = [json.loads(line) for line in lines[: side.steps * task.global_batch]]
    lengths = [encode(processor, row, folder)["input_ids"].shape[1] for row in rows]
    steps = [list(step) for step in itertools.batched(range(len(rows)), task.global_batch)]
    if "length-grouped" in side.setting.options:  # within each step, so that all sides' steps stay the same
        steps = [sorted(step, key=lengths.__getitem__) for step in steps]

    class Reporter(tf.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
            if "loss" in logs:
                side.report(sum(lengths[row] for row in steps[state.global_step - 1]), logs["loss"])

    return rows, [row for step in steps for row in step], Reporter()


def main() -> None:
    side = Side()
    task, setting = side.task, side.setting
    tune_process(task, setting)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    processor, model = tf.AutoProcessor.from_pretrained(task.model, **task.processor), load_model(task)
    backbone = (model.get_base_model() if task.adapter else model).model
    if "compiled" in setting.options:
        compile_layers(model)
    rows, order, reporter = rows_in_steps(side, processor)

    def collator(items: list[dict[str, int]]) -> dict[str, Any]:
        samples = [encode(processor, rows[item["row"]], Path(task.data).parent) for item in items]
        return collate(samples, "padding-free" in setting.options, backbone)

    train(model, processor, task, setting, [{"row": row} for row in order], collator, reporter)


def train(
    model: Any, processor: Any, task: Task, setting: Setting, items: list[dict], collator: Callable, reporter: Any
) -> None:
    """Takes the items once, in order, with the trainer that the setting names."""
    with tempfile.TemporaryDirectory() as output:
        settings = {"output_dir": output, "max_steps": len(items) // task.global_batch, **recipe(task, setting)}
        shared: dict[str, Any] = {"data_collator": collator, "callbacks": [reporter]}
        if setting.trainer == "hf":
            tf.Trainer(model, tf.TrainingArguments(**settings), train_dataset=items, **shared).train()
            return
        import datasets
        import trl

        config = trl.SFTConfig(**settings, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})
        dataset = datasets.Dataset.from_list(items)
        trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=processor, **shared).train()


def recipe(task: Task, setting: Setting) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    return {
        "per_device_train_batch_size": setting.micro_batch,
        "gradient_accumulation_steps": task.global_batch // setting.micro_batch,
        "learning_rate": workload.LR,
        "lr_scheduler_type": "constant",
        "adam_epsilon": workload.EPSILON,
        "optim": "adamw_torch_fused",
        "bf16": task.bf16,
        "use_cpu": not on_gpu,
        "use_liger_kernel": "liger" in setting.options,
        # By default, TRL and ms-swift recompute each layer.
        **({} if setting.options == DEFAULTS else {"gradient_checkpointing": False}),
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # which would wait for a GPU in each micro-batch
        "save_strategy": "no",
        "report_to": "none",
        "remove_unused_columns": False,
        "dataloader_pin_memory": on_gpu,
        "dataloader_num_workers": task.workers,
        "disable_tqdm": True,
    }


if __name__ == "__main__":
    main()
