"""megamm on the same steps. With --no-packing a pack is one sample; a micro-batch still joins its packs."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import pretrain_vlm
from benchmarks.trainer_race import workload
from benchmarks.trainer_race.protocol import DEFAULTS, Side
from megamm.training.watching import hardware

from megatron.training.callbacks import Callback, CallbackContext


def main() -> None:
    side = Side()
    task, setting = side.task, side.setting

    class Reporter(Callback):
        def on_train_step_end(self, context: CallbackContext) -> None:
            line = json.loads(metrics.read_text().splitlines()[-1])
            side.report(line["tokens"], line["loss"], line["mfu"])

    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        is_tuned = setting.options != DEFAULTS
        flags = [
            *workload.megamm_flags(task, setting.micro_batch if is_tuned else None, side.steps),
            *("--metrics-file", metrics, "--no-packing", "--seq-length", 16384),
        ]
        if is_tuned:
            flags += ["--fused-kernels", "on" if "compiled" in setting.options else "off"]
        with mock.patch.object(hardware, "peak_flops", return_value=1.0):  # so that `mfu` is FLOPs a second
            pretrain_vlm.main(list(map(str, flags)), callbacks=[Reporter()])


if __name__ == "__main__":
    main()
