"""Runs `megamm check` on a tiny model of each type, and prints one table of type against layout.

python -m tools.census.check [TYPE ...] [--layouts FSDP PP TP+CP EP] [--folder DIR]

A layout may join several names. Where such a one is refused, each name is tried alone. A run takes the cells that an
earlier one left for the same code and packages, but tries a failed one again. The exit code is 1 if any cell is WRONG
or failed.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import transformers

from megamm.commands.check.command import run
from megamm.errors import UserError
from megamm.families.remembering import remembering
from tools.census.build import build
from tools.census.model_types import all_types, multimodal_types
from tools.census.results import Cell, Results

LAYOUTS = {
    "1": "",
    "DP": "--data-parallel-size 2 --use-distributed-optimizer",
    "FSDP": "--use-torch-fsdp2",
    "PP": "--pipeline-model-parallel-size 2",
    "TP": "--tensor-model-parallel-size 2",
    "CP": "--context-parallel-size 2",
    "EP": "--expert-model-parallel-size 2",
    "recompute": "--recompute-granularity full",
    "LoRA": "--lora-rank 4",
}
_USUAL = ["FSDP", "PP", "TP+CP", "EP"]
_MOST_SECONDS = 900  # for all layouts of a type


def check(folder: Path, layout: str) -> Cell:
    cell, names = _check_once(folder, layout), layout.split("+")
    if cell.verdict != "refused" or len(names) == 1:
        return cell
    alone = {name: _check_once(folder, name) for name in names}
    if faults := [one for one in alone.values() if one.verdict in ("WRONG", "failed")]:
        return faults[0]
    return Cell("refused", cell.reason + "".join(f" {name} alone passes." for name in names if alone[name].trains))


def _check_once(folder: Path, layout: str) -> Cell:
    flags = [word for name in layout.split("+") for word in LAYOUTS[name].split()]
    try:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            run(["--hf-model", str(folder), *flags])
    except UserError as error:
        reason = " ".join(str(error).replace(str(folder), "it").split()).partition(". Describe it")[0]
        if "needs a mixture of experts" in reason or "it has no experts" in reason:
            return Cell("")
        if reason.startswith("this layout differs"):
            return Cell("WRONG", reason)
        return Cell("failed" if reason.startswith(("the run failed", "rounding alone")) else "refused", reason)
    except Exception as error:
        return Cell("failed", f"{type(error).__name__}: {error}")
    return Cell("own" if "its own forward" in printed.getvalue() else "family")


def _check_type(name: str, folder: Path, layouts: Sequence[str], results: Results) -> None:
    try:
        build(name, folder)
    except Exception as error:
        for layout in layouts:
            results.add(name, layout, Cell("failed", f"it cannot be built here ({type(error).__name__}: {error})"))
        return
    with remembering():
        for layout in layouts:
            results.add(name, layout, check(folder, layout))


def _cells_of(name: str, layouts: Sequence[str], results: Results) -> list[Cell]:
    """A fork has the imports done, and a type that hangs or crashes ends only itself."""
    unfinished, known = Cell("failed", "it crashes or hangs"), results.of(name)
    if missing := [layout for layout in layouts if known.get(layout, unfinished).verdict == "failed"]:
        with tempfile.TemporaryDirectory(prefix="megamm-census-") as folder:
            arguments = name, Path(folder), missing, results
            process = multiprocessing.get_context("fork").Process(target=_check_type, args=arguments)
            process.start()
            try:
                process.join(_MOST_SECONDS)
            finally:
                process.kill()
                process.join()
    return [results.of(name).get(layout, unfinished) for layout in layouts]


def _line(first: str, cells: Sequence[object]) -> str:
    return f"| {first:<26} | " + " | ".join(f"{cell!s:<7}" for cell in cells) + " |"


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="a type or a pairing; default: all multimodal types")
    parser.add_argument("--layouts", nargs="+", default=_USUAL, help=f"of: {', '.join(LAYOUTS)}")
    parser.add_argument("--folder", type=Path, default=Path("build/census"), help="keeps the results")
    flags = parser.parse_args(argv)
    if unknown := {name for layout in flags.layouts for name in layout.split("+")} - LAYOUTS.keys():
        parser.error(f"there is no layout {min(unknown)}. Use: {', '.join(LAYOUTS)}.")
    if unknown := set(flags.types) - {*all_types(), *transformers.CONFIG_MAPPING}:
        parser.error(f"{min(unknown)} is neither a model type of transformers nor one of the census's pairings.")
    return flags


def main(argv: Sequence[str] | None = None) -> int:
    flags, started = _parse(argv), time.monotonic()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # As the tests' fork server does: each rank would otherwise spend more on its start than on a tiny model.
    importlib.import_module("tests.support.preload")
    results, table = Results(flags.folder), {}
    print(_line("type", flags.layouts), _line("---", ["---"] * len(flags.layouts)), sep="\n", flush=True)
    for name in flags.types or multimodal_types():
        table[name] = cells = _cells_of(name, flags.layouts, results)
        print(_line(name, [cell.verdict for cell in cells]), flush=True)
        for reason in dict.fromkeys(cell.reason for cell in cells if cell.reason):
            print(f"{name}: {reason}", file=sys.stderr, flush=True)
    totals = [sum(cell.trains for cell in column) for column in zip(*table.values(), strict=True)]
    print(_line(f"of {len(table)}, in {time.monotonic() - started:.0f} s", totals))
    print(f"{sum(any(cell.trains for cell in cells) for cells in table.values())} train in some layout.")
    return int(any(cell.verdict in ("WRONG", "failed") for cells in table.values() for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
