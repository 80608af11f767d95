"""Peak memory of converting a model of several GB both ways: `python -m benchmarks.conversion_memory`."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, LlavaConfig

_COMMAND = "from megamm.commands.main import main; main(sys.argv[1:])"
_IMPORTS = "import megamm.compat.megatron_import, megamm.commands.import_hf"


def write_model(folder: Path, layers: int) -> None:
    """A LLaVA with layers of Llama-7B's width in bf16, in shards of about 1 GB."""
    config = LlavaConfig(text_config={"model_type": "llama", "num_hidden_layers": layers})
    with torch.device("meta"):
        shapes = {k: v.shape for k, v in AutoModelForImageTextToText.from_config(config).state_dict().items()}
    config.save_pretrained(folder)
    shards: list[list[str]] = [[]]
    for key in shapes:
        if 2 * sum(shapes[other].numel() for other in shards[-1]) > 10**9:
            shards.append([])
        shards[-1].append(key)
    files: dict[str, str] = {}
    for number, keys in enumerate(shards):
        name = f"model-{number}.safetensors"
        save_file({key: torch.full(shapes[key], len(key), dtype=torch.bfloat16) for key in keys}, folder / name)
        files |= dict.fromkeys(keys, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def peak_bytes(*arguments: object) -> int:
    """The child reports its own high-water mark: the one that `wait4` gives starts from this process's."""
    program = "import sys, atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    program += _COMMAND if arguments else _IMPORTS
    status = subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)], text=True)
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="0.4 GB each.")
    with tempfile.TemporaryDirectory() as name:
        source, megatron, back = (Path(name) / part for part in ("source", "megatron", "back"))
        write_model(source, parser.parse_args().layers)
        sizes = [path.stat().st_size for path in source.glob("*.safetensors")]
        print(f"{sum(sizes) / 1e9:.1f} GB in {len(sizes)} shards of up to {max(sizes) / 1e9:.2f} GB")
        for label, arguments in {
            "the imports alone": (),
            "import": ("import", "--hf-model", source, "--output", megatron),
            "export": ("export", "--load", megatron, "--output", back),
        }.items():
            peak = peak_bytes(*arguments)
            print(f"{label:<18} peak {peak / 1e9:.2f} GB = {peak / max(sizes):.2f} shards")


if __name__ == "__main__":
    main()
