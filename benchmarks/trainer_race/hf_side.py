"""HF Trainer with fused AdamW and SDPA, as a careful user would set it up."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf

from benchmarks.trainer_race import workload
from benchmarks.trainer_race.protocol import Side


def encode(processor: Any, messages: list[dict]) -> dict[str, torch.Tensor]:
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    prompt = processor.apply_chat_template(messages[:1], add_generation_prompt=True)
    reply = processor.tokenizer(processor.apply_chat_template(messages)[len(prompt) :], add_special_tokens=False)
    ids = inputs["input_ids"][0]
    labels = torch.full_like(ids, -100)
    labels[-len(reply["input_ids"]) : -1] = ids[-len(reply["input_ids"]) : -1]  # not the newline after the end token
    return {"input_ids": ids, "labels": labels, "pixel_values": inputs.get("pixel_values")}


def collate(samples: list[dict[str, torch.Tensor]], padding_free: bool) -> dict[str, Any]:
    ids, labels = [s["input_ids"] for s in samples], [s["labels"] for s in samples]
    if padding_free:
        positions = [torch.arange(len(one)) for one in ids]
        batch = {"input_ids": ids, "labels": labels, "position_ids": positions}
        tensors = {name: torch.cat(parts)[None] for name, parts in batch.items()}
    else:
        pad = torch.nn.utils.rnn.pad_sequence
        tensors = {"input_ids": pad(ids, True), "labels": pad(labels, True, -100)}
        tensors["attention_mask"] = pad([torch.ones_like(one) for one in ids], True)
    if images := [s["pixel_values"] for s in samples if s["pixel_values"] is not None]:
        tensors["pixel_values"] = torch.cat(images)  # no padding tiles
    return {**tensors, "use_cache": False}


def main() -> None:
    side = Side()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    processor = tf.AutoProcessor.from_pretrained(side.model, **workload.PROCESSOR)
    model = tf.AutoModelForImageTextToText.from_pretrained(side.model, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    if side.setting.adapter:
        model = peft.PeftModel.from_pretrained(model, side.setting.adapter, is_trainable=True)

    rows = [json.loads(line)["messages"] for line in Path(side.data).read_text().splitlines()]
    steps = [
        [(len(encode(processor, row)["input_ids"]), row) for row in step]
        for step in itertools.batched(rows, workload.SAMPLES_A_STEP)
    ]
    if side.setting.batching == "length-grouped":  # within each step, so that both sides' steps stay the same
        steps = [sorted(step, key=lambda pair: pair[0]) for step in steps]

    class Reporter(tf.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
            if "loss" in logs:
                side.report(sum(length for length, _ in steps[state.global_step - 1]), logs["loss"])

    with tempfile.TemporaryDirectory() as output:
        arguments = tf.TrainingArguments(
            output,
            per_device_train_batch_size=side.setting.micro_batch,
            gradient_accumulation_steps=workload.SAMPLES_A_STEP // side.setting.micro_batch,
            max_steps=side.steps,
            learning_rate=workload.LR,
            lr_scheduler_type="constant",
            adam_epsilon=workload.EPSILON,
            optim="adamw_torch_fused",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            remove_unused_columns=False,
            dataloader_pin_memory=torch.cuda.is_available(),
            disable_tqdm=True,
        )
        padding_free = side.setting.batching == "padding-free"
        tf.Trainer(
            model,
            arguments,
            data_collator=lambda rows: collate([encode(processor, row) for row in rows], padding_free),
            train_dataset=[row for step in steps for _, row in step],
            callbacks=[Reporter()],
        ).train()


if __name__ == "__main__":
    main()
