"""Holds an export to two of its readers: transformers 4.57, and llama.cpp's converter for the text and the tower.

Without `--export` it first trains SmolVLM-256M for two steps in fp32, and also compares the loss that transformers 4.57
gets from the export with the run's own validation loss. The readers live in an environment that this script makes.
"""

import argparse
import contextlib
import importlib.metadata
import json
import math
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from PIL import Image

_PACKAGES = ["transformers==4.57.6", "gguf==0.19.0", "sentencepiece", "protobuf"]
_CONDA_PACKAGE = "llama.cpp=8646"  # Later builds no longer ship the converter.
_CONVERTER = "convert_hf_to_gguf.py"
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TILE = 512  # An image of this size is not resized, which the two releases do with different libraries.
_TOLERANCE = 1e-5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", type=Path, metavar="DIR", help="An export to check. Default: train one.")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="A checkout. Default: conda-forge's package.")
    parser.add_argument("--folder", type=Path, default=Path("out/readers"), help="For the environment and the results.")
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    converter, python = _find_converter(args.llama_cpp, folder), _make_environment(folder)
    export = args.export or _train(folder)

    row = [] if args.export else [folder / "valid.jsonl"]
    output = _run(folder / "transformers.log", python, Path(__file__).with_name("load.py"), export, *row)
    loaded = json.loads(output.splitlines()[-1])
    print(f"transformers {loaded['version']} loads {loaded['model']} in {loaded['dtype']}, and {loaded['processor']}")
    if row:
        validated = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]
        print(f"with its patch positions corrected, its loss is {loaded['loss']:.7f}; valid_loss was {validated:.7f}")
        if not math.isclose(loaded["loss"], validated, rel_tol=_TOLERANCE):
            sys.exit("The export is not the model that was validated.")
    parts = {"text": [], "mmproj": ["--mmproj"]} if loaded["has_tower"] else {"text": []}
    for part, flags in parts.items():
        gguf = folder / f"{part}.gguf"
        _run(folder / f"{part}.log", python, converter, export, "--outfile", gguf, "--outtype", "f16", *flags)
        print(f"{_CONVERTER} writes {gguf} ({gguf.stat().st_size / 1e6:.0f} MB)")


def _run(log: Path, *command: object) -> str:
    """Returns the command's standard output, and ends the script if it fails."""
    with log.open("w") as errors:
        done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-2000:]}{log.read_text()[-2000:]}\nFailed: {' '.join(map(str, command))}\nSee {log}.")
    return done.stdout


def _find_converter(checkout: Path | None, folder: Path) -> Path:
    if checkout is not None:
        if not (checkout / _CONVERTER).is_file():
            sys.exit(f"--llama-cpp {checkout} has no {_CONVERTER}. Give the root of a checkout.")
        return checkout / _CONVERTER
    prefix = folder / "llama.cpp"
    if not (prefix / "bin" / _CONVERTER).is_file():
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            sys.exit("Install micromamba, which fetches the converter, or give a checkout as --llama-cpp.")
        _run(
            folder / "conda.log", conda, "create", "-y", "-p", prefix, "--no-deps", "-c", "conda-forge", _CONDA_PACKAGE
        )
    return prefix / "bin" / _CONVERTER


def _make_environment(folder: Path) -> Path:
    """Returns its Python. It links to the running environment's torch, which spares a download of gigabytes."""
    environment, log = folder / "venv", folder / "install.log"
    python = environment / "bin/python"
    if not python.exists():
        _run(log, sys.executable, "-m", "venv", environment)
    _run(log, python, "-m", "pip", "install", "--no-compile", *_PACKAGES)
    borrowed = environment / "borrowed"
    shutil.rmtree(borrowed, ignore_errors=True)
    borrowed.mkdir()
    for path in _paths_of(["torch", "torchvision"]):
        (borrowed / path.name).symlink_to(path)
    (environment / f"lib/python{sysconfig.get_python_version()}/site-packages/borrowed.pth").write_text(f"{borrowed}\n")
    return python


def _paths_of(names: list[str]) -> set[Path]:
    """What these packages and their requirements have in site-packages. Others there may need a later transformers."""
    paths, seen = set(), set()
    while names:
        if (name := names.pop()) in seen:
            continue
        seen.add(name)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # It is for another platform.
            package = importlib.metadata.distribution(name)
            tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
            paths |= {Path(str(package.locate_file(top))) for top in tops}
            names += [re.split(r"[^\w.-]", line)[0] for line in package.requires or () if "extra ==" not in line]
    return paths


def _train(folder: Path) -> Path:
    """A setting, an added token and a frozen part give the export edited files and two dtypes."""
    Image.radial_gradient("L").resize((_TILE, _TILE)).convert("RGB").save(folder / "image.png")
    reply = {"role": "assistant", "content": [{"type": "text", "text": "It is <answer> a dark spot."}]}
    question, image = {"type": "text", "text": "What is this?"}, {"type": "image", "image": str(folder / "image.png")}
    for name, content in (("train", [question]), ("valid", [image, question])):
        row = {"messages": [{"role": "user", "content": content}, reply]}
        (folder / f"{name}.jsonl").write_text(json.dumps(row) + "\n")
    (folder / "metrics.jsonl").unlink(missing_ok=True)
    settings = json.dumps({"do_image_splitting": False, "size": {"longest_edge": _TILE}})
    _run(
        folder / "train.log",
        *(sys.executable, "-m", "pretrain_vlm", "--hf-model", _MODEL, "--processor-kwargs", settings),
        *("--train-data-path", folder / "train.jsonl", "--valid-data-path", folder / "valid.jsonl"),
        *("--seq-length", 128, "--no-packing", "--train-iters", 2, "--lr", 2e-5, "--num-workers", 0),
        *("--add-tokens", "<answer>", "--freeze", "vision", "--export-hf", folder / "export"),
        *("--metrics-file", folder / "metrics.jsonl", "--megatron-log", folder / "megatron.log"),
    )
    return folder / "export"


if __name__ == "__main__":
    main()
