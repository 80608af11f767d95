"""Gathers the wheels that `make gpu` needs on a machine with no network. Copy their folder there with the repository.

That machine is taken to have a usual GPU image: torch 2.11 or later with torchvision and Triton, transformers 5.17 or
later, peft, accelerate, pyarrow 21 or later, pandas, einops, xxhash, requests, tensorboard, pytest and pytest-xdist.
"""

import argparse
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

FOLDER = Path(__file__).parents[2] / "wheels"
# Their own dependencies are not fetched, so these are versions that have passed a dry run together.
REQUIREMENTS = (
    *("megatron-core>=0.21,<0.22", "av>=19,<20", "lmdb", "num2words", "webdataset", "braceexpand", "fla-core==0.6.2"),
    *("jiwer>=4", "rapidfuzz", "trl==1.20.0", "liger-kernel==0.8.7"),
    # A later datasets needs pyarrow 24, whose wheel is larger than all of these together.
    *("datasets==4.7.0", "dill==0.4.0", "multiprocess==0.70.18"),
)
_GLIBC_MINORS = range(17, 29)  # pip matches a manylinux tag exactly.


def gather(folder: Path, python_version: str, machine: str) -> list[Path]:
    """Downloads from pip's configured index. The folder's earlier wheels go only once all new ones have come."""
    pip = ["pip"] if importlib.util.find_spec("pip") else ["uv", "tool", "run", "pip"]  # uv's environments lack pip.
    platforms = [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS)]
    target = ["--python-version", python_version, "--implementation", "cp", *(f"--platform={x}" for x in platforms)]
    with tempfile.TemporaryDirectory() as fresh:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", fresh, *target]
        if subprocess.run([sys.executable, "-m", *pip, "download", *options, *REQUIREMENTS]).returncode:
            sys.exit(f"error: pip got no wheels for Python {python_version} on {machine}. It has said why above.")
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob("*.whl"):
            earlier.unlink()
        return [Path(shutil.move(wheel, folder)) for wheel in sorted(Path(fresh).iterdir())]


def unpack_missing(folder: Path, target: Path) -> list[str]:
    """Unpacks into `target` the wheels of packages that this environment lacks, and returns their names."""
    unpacked, supported = [], set(sys_tags())
    for wheel in sorted(folder.glob("*.whl")):
        name, _, _, tags = parse_wheel_filename(wheel.name)
        if any(importlib.metadata.distributions(name=name)):
            continue
        if supported.isdisjoint(tags):
            sys.exit(
                f"error: {wheel} is not for this Python or machine. Gather the wheels again, with "
                "`python -m benchmarks.gpu.wheels` and its --python-version or --machine."
            )
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)
        unpacked.append(str(name))
    return unpacked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="Of the GPU machine. Default: 3.12.")
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64", help="Its processor.")
    args = parser.parse_args()
    wheels = gather(FOLDER, args.python_version, args.machine)
    print(*(wheel.name for wheel in wheels), sep="\n")
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 2**20:.1f} MiB, in {FOLDER}")


if __name__ == "__main__":
    main()
