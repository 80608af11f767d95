"""Keeps the census's cells, so that an interrupted run goes on. A change of code or of a package starts afresh."""

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from megamm.atomic_files import write_atomically

_ROOT = Path(__file__).parents[2]
_SOURCES = ("megamm/**/*.py", "pretrain_vlm.py", "tools/census/*.py")


class Cell(NamedTuple):
    verdict: str  # family or own, by the way that it trained; refused, WRONG or failed; or empty
    reason: str = ""

    @property
    def trains(self) -> bool:
        return self.verdict in ("family", "own")


class Results:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / f"results-{_digest_of_code()}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def of(self, name: str) -> dict[str, Cell]:
        """Returns a type's cells, by their layouts."""
        path = self._folder / f"{name}.json"
        return {layout: Cell(*cell) for layout, cell in json.loads(path.read_text()).items()} if path.exists() else {}

    def add(self, name: str, layout: str, cell: Cell) -> None:
        write_atomically(self._folder / f"{name}.json", json.dumps(self.of(name) | {layout: cell}, indent=1))


def _digest_of_code() -> str:
    files = [(str(path.relative_to(_ROOT)), path.read_bytes()) for glob in _SOURCES for path in _ROOT.glob(glob)]
    packages = {f"{package.name} {package.version}" for package in metadata.distributions()}
    return hashlib.sha256(repr((sorted(files), sorted(packages))).encode()).hexdigest()[:16]
