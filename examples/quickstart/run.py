"""Teaches SmolVLM-256M to read handwritten digits, and scores it before and after with `megamm predict`."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
OUT = Path("out/quickstart")
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile of 256 x 256 pixels, which is 16 tokens, in place of 17 tiles of 512 x 512.
SMALL_IMAGES = {
    "do_image_splitting": False,
    "size": {"longest_edge": 256},
    "max_image_size": {"longest_edge": 256},
    "image_seq_len": 16,
}
PROCESSOR = f"--processor-kwargs {shlex.quote(json.dumps(SMALL_IMAGES))}"
SCORING = f"--data-path {OUT}/data/held_out.jsonl --eval-generate digit:accuracy exact-match --eval-max-new-tokens 10"


def python(arguments: str) -> None:
    print(f"\n$ python {arguments}", flush=True)
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))  # for digit.py
    if code := subprocess.call([sys.executable, *shlex.split(arguments)], env=os.environ | {"PYTHONPATH": path}):
        sys.exit(code)


def main() -> None:
    subprocess.run([sys.executable, HERE.parent / "digits.py", OUT / "data"], check=True)
    python(
        f"-m pretrain_vlm --hf-model {MODEL} --train-data-path {OUT}/data/train.jsonl {PROCESSOR} --seq-length 260 "
        f"--train-iters 18 --freeze vision projector --lr 5e-5 --min-lr 1e-5 --export-hf {OUT}/model"
    )
    before, after = OUT / "before.jsonl", OUT / "after.jsonl"
    for replies in (before, after):  # An earlier run's would be refused, if they are of other weights.
        replies.unlink(missing_ok=True)
    python(f"-m megamm predict --hf-model {MODEL} {PROCESSOR} {SCORING} --output {before}")
    # The export keeps the processor's settings.
    python(
        f"-m megamm predict --hf-model {OUT}/model {SCORING} --output {after} --compare {before} --html {OUT}/page.html"
    )
    print(f"\nOpen {OUT}/page.html to see both models' replies side by side.")
    print("Data: Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI (CC BY 4.0).")


if __name__ == "__main__":
    main()
