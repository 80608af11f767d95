"""ms-swift's own `sft` pipeline: its data sets, collator, trainer and loss. It runs in an environment of its own.

Its template for Idefics3 is Llama 3's, with that model's image token written in. So a registered one gives it the
same tokens as the other sides.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from benchmarks.trainer_race import hf_side
from benchmarks.trainer_race.protocol import Side

_TEMPLATE = "smolvlm"
_NOT_ITS_OWN = ("use_liger_kernel", "train_sampling_strategy", "remove_unused_columns")


def main() -> None:
    os.environ["LOG_LEVEL"] = "WARNING"
    # All sides get the same torch. 2.16 has dropped this decorator, which ms-swift 4.6 puts on its ring attention.
    vars(torch.jit).setdefault("script", lambda function: function)
    from swift.arguments import SftArguments
    from swift.pipelines.train.sft import SwiftSft
    from swift.template import Template, TemplateMeta, register_template

    side = Side()
    task, setting, folder = side.task, side.setting, Path(side.task.data).parent
    hf_side.tune_process(task, setting)
    processor = tf.AutoProcessor.from_pretrained(task.model, **task.processor)
    rows, order, reporter = hf_side.rows_in_steps(side, processor)

    class SameTokens(Template):
        def encode(self, row: dict[str, Any], **_: Any) -> dict[str, Any]:
            images = [image["path"] for image in row.get("images") or ()]
            sample = hf_side.encode(processor, {"messages": row["messages"], "images": images}, folder)
            tokens = {name: sample[name][0].tolist() for name in ("input_ids", "labels")}
            return {**tokens, "pixel_values": sample.get("pixel_values")}

    class Pipeline(SwiftSft):
        def train(self, trainer: Any) -> Any:
            hf_side.narrow_frozen_weights(trainer.model, task)
            if "compiled" in setting.options:
                hf_side.compile_layers(trainer.model)
            trainer.add_callback(reporter)
            return super().train(trainer)

    register_template(TemplateMeta(_TEMPLATE, [], ["{{QUERY}}"], [], template_cls=SameTokens))
    with tempfile.TemporaryDirectory() as output:
        (data := Path(output, "rows.jsonl")).write_text("".join(json.dumps(rows[row]) + "\n" for row in order))
        recipe = {name: value for name, value in hf_side.recipe(task, setting).items() if name not in _NOT_ITS_OWN}
        model = {"model": task.model, "model_type": "idefics3", "use_hf": True, "check_model": False}
        trained = {"tuner_type": "full", "freeze_vit": task.freezes_tower, "freeze_aligner": False}
        if task.adapter:
            trained = {"tuner_type": "lora", "adapters": [task.adapter], "load_args": False}
        arguments = SftArguments(
            **model | trained | recipe,
            torch_dtype="float32",
            fp16=False,
            attn_impl="sdpa",
            template=_TEMPLATE,
            dataset=[str(data)],
            strict=True,
            dataset_shuffle=False,
            train_dataloader_shuffle=False,
            weight_decay=0,
            adam_beta2=0.999,
            max_steps=side.steps,
            output_dir=output,
        )
        Pipeline(arguments).main()


if __name__ == "__main__":
    main()
