"""The run that is disturbed, here and in tools/slurm, and what makes two runs the same."""

import json
from pathlib import Path

from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
LAUNCHER = ROOT / "examples/smolvlm/256m.sh"
_SAME_FIELDS = ("iteration", "loss", "grad_norm", "lr", "tokens", "valid_loss", "skipped", "rolled_back_to")


def prepare(folder: Path) -> dict[str, str]:
    """Writes a tiny Qwen3-VL with dropout, and rows with images. Returns the launcher's variables."""
    from tests.support import conversations, tiny_models  # They import transformers, which takes a while.

    model = tiny_models.save("qwen3_vl", folder / "model", attention_dropout=0.1)
    train = conversations.write_conversations(folder / "train.jsonl", (1, 0, 2, 1) * 25)
    valid = conversations.write_conversations(folder / "valid.jsonl", (1, 0, 2, 1), seed=1)
    variables = {"MODEL": model, "DATA": train, "VALID_DATA": valid, "XDG_CACHE_HOME": folder / "cache"}
    return {name: str(path) for name, path in variables.items()} | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def flags(steps: int) -> list[str]:
    return f"--train-iters {steps} --no-bf16 --seq-length 160 --global-batch-size 2 --lr 1e-3 --num-workers 1".split()


def differences(output: Path, undisturbed: Path) -> list[str]:
    """Returns the exported tensors that are not the same bit for bit, and the metrics file if its lines are not."""
    got, wanted = (load_file(folder / "model/model.safetensors") for folder in (output, undisturbed))
    found = sorted(got.keys() ^ wanted.keys())
    found += [key for key in wanted if key in got and got[key].numpy().tobytes() != wanted[key].numpy().tobytes()]
    if metrics(output) != metrics(undisturbed):
        found.append("metrics.jsonl")
    return found


def metrics(output: Path) -> list[dict[str, object]]:
    """Returns each line's fields that do not depend on the clock."""
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [{field: line.get(field) for field in _SAME_FIELDS} for line in lines]
