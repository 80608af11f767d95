"""TRL's DPOTrainer with its own collator, on the recipe of the other sides."""

import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers as tf
import trl

from benchmarks.trainer_race.hf_side import compile_layers, load_model, recipe, tune_process
from benchmarks.trainer_race.protocol import Side, Task


def load_pairs(task: Task) -> Any:
    """As messages, which is how TRL takes a pair with an image."""
    rows: list[dict[str, Any]] = []
    for row in map(json.loads, Path(task.data).read_text().splitlines()):
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        rows.append({name: [{"role": role, "content": row[name]}] for name, role in roles.items()})
        rows[-1]["images"] = [str(Path(task.data).with_name(name)) for name in row["images"]]
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))


def main() -> None:
    side, tokens = Side(), [0]
    task, bare = side.task, side.task._replace(adapter="")
    tune_process(task, side.setting)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    datasets.disable_progress_bars()

    class Reporter(tf.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
            if "loss" in logs:
                tokens.append(int(logs["num_tokens"]))
                side.report(tokens[-1] - tokens[-2], logs["loss"])

    def collate(rows: list[dict]) -> dict[str, Any]:
        """Leaves the line break after the end token unscored, as megamm does."""
        batch = stock_collator(rows)
        lengths = batch["attention_mask"].sum(1)
        batch["completion_mask"][torch.arange(len(lengths)), lengths - 1] = 0
        return batch

    # Given a config, TRL's reference is the model with its adapter off, and it holds no copy of anything.
    lora = peft.LoraConfig.from_pretrained(task.adapter) if task.adapter else None
    if lora:
        lora.inference_mode = False
    with tempfile.TemporaryDirectory() as output:
        settings = {"max_steps": side.steps, "max_length": None, "pad_to_multiple_of": None}
        trainer = trl.DPOTrainer(
            load_model(bare),
            None if lora else load_model(bare),
            trl.DPOConfig(output, **settings, **recipe(task, side.setting)),
            train_dataset=load_pairs(task),
            processing_class=tf.AutoProcessor.from_pretrained(task.model, **task.processor),
            callbacks=[Reporter()],
            peft_config=lora,
        )
        if lora:
            peft.set_peft_model_state_dict(trainer.model, peft.load_peft_weights(task.adapter))
        if "compiled" in side.setting.options:
            for model in filter(None, (trainer.model, trainer.ref_model)):
                compile_layers(model)
        stock_collator, trainer.data_collator = trainer.data_collator, collate
        trainer.train()


if __name__ == "__main__":
    main()
