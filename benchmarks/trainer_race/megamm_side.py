"""megamm on the same steps. With --no-packing a pack is one sample; a micro-batch still joins its packs."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import pretrain_vlm
from benchmarks.trainer_race import workload
from benchmarks.trainer_race.protocol import Side
from megamm.training import hardware

from megatron.training.callbacks import Callback, CallbackContext


def main() -> None:
    side = Side()
    task, setting = side.task, side.setting

    class Reporter(Callback):
        def on_train_step_end(self, context: CallbackContext) -> None:
            line = json.loads(metrics.read_text().splitlines()[-1])
            side.report(line["tokens"], line["loss"], line["mfu"], line["peak_memory_bytes"])

    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        flags = [
            *("--hf-model", task.model, "--train-data-path", task.data, "--metrics-file", metrics),
            *("--processor-kwargs", json.dumps(task.processor), "--num-workers", task.workers),
            *("--no-shuffle", "--no-packing", "--seq-length", 16384, "--train-iters", side.steps),
            *("--micro-batch-size", setting.micro_batch, "--global-batch-size", task.samples_a_step),
            *("--lr", workload.LR, "--lr-decay-style", "constant", "--adam-eps", workload.EPSILON, "--weight-decay", 0),
            *("--fused-kernels", "on" if "compiled" in setting.options else "off"),
        ]
        flags += ["--freeze", "vision"] * task.freezes_tower + ["--bf16"] * task.bf16
        flags += ["--lora-load", task.adapter] if task.adapter else []
        with mock.patch.object(hardware, "peak_flops", return_value=1.0):  # so that `mfu` is FLOPs a second
            pretrain_vlm.main(list(map(str, flags)), callbacks=[Reporter()])


if __name__ == "__main__":
    main()
