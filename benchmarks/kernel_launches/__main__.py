"""Counts what this tree and an earlier one ask of a GPU. It needs no GPU, and takes a few minutes.

python -m benchmarks.kernel_launches [--against REV_OR_FOLDER] [--only dense step] [--details]
"""

import argparse
import io
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import transformers

from benchmarks.kernel_launches.rank import PACK, Counts
from benchmarks.kernel_launches.runs import DENSE_MODEL, FEW_TOKENS, MORE_TOKENS, Runs

_ROOT = Path(__file__).parents[2]
_RELEASE = "1f0bd2e"  # 0.1.0
_EXPERT_COUNTS = (4, 16)
_HOW = f"""\
Counted on the emulated GPU, in the second step of the real pretrain(), in bf16 with the default kernels. Nothing ran
on a GPU, and nothing was timed.
- A compiled region counts as what Inductor's code for sm_90 launches at {PACK:,} tokens. It is generated, not run.
- Any other operator counts as one launch, also a matmul or an attention that a library would run as several.
- fla is a stand-in with its real signature. A call counts as the kernels that the real package launches for it.
  It serves only megamm's own call: a baseline that leaves the rule to transformers runs torch's code in both rows.
- A layer is the second of three, forward and backward, with its gradients' accumulation. The dense one has the widths
  of {DENSE_MODEL}. The others are small.
- Waits and collectives are those of the first of two data-parallel ranks, for a small Qwen3-VL on images.
"""

Row = tuple[str, dict[str, int]]  # what is counted, and the count by kernel or by source line


def _dense(runs: Runs, tree: Path | None) -> Iterator[Row]:
    counts = runs.dense_layer(tree)
    yield "Dense layer: launches forward", counts.forward
    yield "Dense layer: launches backward", counts.backward
    yield "Dense layer: launches", _both_ways(counts)


def _step(runs: Runs, tree: Path | None) -> Iterator[Row]:
    counts = runs.step(tree)
    yield "Waits inside a step's two micro-batches", counts.waits_in_micro_batches
    yield "Waits at a step's end", counts.waits_at_end
    yield "Gloo collectives at a step's end", counts.gloo_at_end


def _linear_attention(runs: Runs, tree: Path | None) -> Iterator[Row]:
    for with_fla in (True, False):
        for tokens in (FEW_TOKENS, MORE_TOKENS):
            title = f"Linear-attention layer {'with' if with_fla else 'without'} fla, {tokens} tokens: launches"
            yield title, _both_ways(runs.linear_attention_layer(tree, tokens, with_fla=with_fla))


def _experts(runs: Runs, tree: Path | None) -> Iterator[Row]:
    """Each token takes all experts. The emulator spoils an idle one's gradient, which 0.1.0 would read."""
    for experts in _EXPERT_COUNTS:
        yield f"Layer of {experts} experts: launches", _both_ways(runs.expert_layer(tree, experts, per_token=experts))


_PARTS: dict[str, Callable[[Runs, Path | None], Iterator[Row]]] = {
    "dense": _dense,
    "step": _step,
    "linear-attention": _linear_attention,
    "experts": _experts,
}


def _both_ways(counts: Counts) -> dict[str, int]:
    return {"forward": sum(counts.forward.values()), "backward": sum(counts.backward.values())}


def _copy_tree(source: str, folder: Path) -> None:
    """Only megamm and its script, so that both trees are counted by this tree's emulator."""
    if (Path(source) / "megamm").is_dir():
        shutil.copytree(Path(source) / "megamm", folder / "megamm")
        shutil.copy(Path(source) / "pretrain_vlm.py", folder)
        return
    command = ["git", "-C", str(_ROOT), "archive", "--", source, "megamm", "pretrain_vlm.py"]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        reason = archive.stderr.decode().strip()
        raise SystemExit(f"--against {source} is neither a folder with megamm in it nor a revision ({reason}).")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def _print_row(title: str, before: dict[str, int], now: dict[str, int], details: bool) -> None:
    old, new = sum(before.values()), sum(now.values())
    change = f"{new / old - 1:+.0%}" if old else ""
    print(f"{title:<90}{old:>10}{new:>10}{change:>8}", flush=True)
    if details:
        for name in before | now:
            print(f"    {name[:85]:<86}{before.get(name, ''):>10}{now.get(name, ''):>10}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=_RELEASE, help="The baseline: a git revision, or a checkout's folder.")
    parser.add_argument("--only", nargs="+", choices=list(_PARTS), default=list(_PARTS))
    parser.add_argument("--details", action="store_true", help="List each kernel, and each line that waits.")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        baseline, runs = Path(folder) / "baseline", Runs(Path(folder))
        _copy_tree(args.against, baseline)
        print(f"{_HOW}\nThe baseline is {args.against}.\n\n{'baseline':>100}{'this tree':>10}", flush=True)
        for part in (_PARTS[name] for name in args.only):
            for (title, before), (_, now) in zip(part(runs, baseline), part(runs, None), strict=True):
                _print_row(title, before, now, args.details)


if __name__ == "__main__":
    main()
