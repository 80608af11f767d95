"""megamm on the same steps. With --no-packing a pack is one sample; a micro-batch still joins its packs."""

import json
import tempfile
from pathlib import Path

import pretrain_vlm
from benchmarks.trainer_race import workload
from benchmarks.trainer_race.protocol import Side

from megatron.training.callbacks import Callback, CallbackContext


def main() -> None:
    side = Side()

    class Reporter(Callback):
        def on_train_step_end(self, context: CallbackContext) -> None:
            line = json.loads(metrics.read_text().splitlines()[-1])
            side.report(line["tokens"], line["loss"])

    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        flags = [
            *("--hf-model", side.model, "--train-data-path", side.data, "--metrics-file", metrics),
            *("--processor-kwargs", json.dumps(workload.PROCESSOR), "--freeze", "vision"),
            *("--no-shuffle", "--no-packing", "--seq-length", 2048, "--num-workers", 0, "--train-iters", side.steps),
            *("--micro-batch-size", side.setting.micro_batch, "--global-batch-size", workload.SAMPLES_A_STEP),
            *("--lr", workload.LR, "--lr-decay-style", "constant", "--adam-eps", workload.EPSILON, "--weight-decay", 0),
        ]
        flags += ["--lora-load", side.setting.adapter] if side.setting.adapter else []
        pretrain_vlm.main(list(map(str, flags)), callbacks=[Reporter()])


if __name__ == "__main__":
    main()
