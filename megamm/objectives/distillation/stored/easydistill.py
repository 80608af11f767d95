"""EasyDistill's logits: line i holds one {token id: probability} for each token of row i's last reply."""

import codecs
from collections.abc import Iterator
from copy import copy as shallow_copy
from pathlib import Path
from typing import IO, Any

import torch

from megamm.data.encoding.encoder import Encoder
from megamm.data.sample import Sample
from megamm.data.sources.containers.expansion import GZIP, open_unpacked
from megamm.data.sources.containers.index import Index, RowLocation
from megamm.data.sources.dataset import Dataset
from megamm.data.sources.json_text import parse_json
from megamm.errors import BadSample, TeacherMismatch, UserError
from megamm.losses.top_k import TopK
from megamm.storage import AnyPath

_ROUNDING = 1e-2  # Probabilities that a bf16 model gave may add up to a little over 1.
_ROWS_CHECKED = 8


class EasyDistillLogits:
    def __init__(
        self, path: Path, dataset: Dataset, encoder: Encoder, temperature: float, vocabulary: int, cache: Path
    ) -> None:
        self._path, self._dataset, self._encoder, self.shared = path, dataset, encoder, vocabulary
        self._replies_only = shallow_copy(encoder)
        self._replies_only.train_on_prompt = False
        self._lines = Index(path, _scan, cache, variant="logits")
        if temperature != 1:
            raise UserError(f"{path} holds EasyDistill's probabilities at temperature 1. Remove --kd-temperature.")
        files = [file for source in dataset.sources for file in source.files]
        if len(files) != 1:
            raise UserError(f"{path} is matched to rows by number, so the data must be one file, not {len(files)}.")
        rows, self._selected = files[0].rows, files[0].selected
        if len(rows) != len(self._lines):
            raise UserError(
                f"{path} has {len(self._lines):,} lines, and {rows.name} has {len(rows):,} rows. "
                "Give the logits that were written with that file."
            )

    def check_rows(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks only the first few rows, as the file is large. `lookup` checks each row in its turn."""
        if rank > 0:
            return
        for row in range(min(len(self._dataset), _ROWS_CHECKED)):
            try:
                self._read(row)
            except TeacherMismatch as error:
                raise UserError(f"{self._dataset.where(row)}: {error}") from None

    def lookup(self, sample: Sample, target_ids: torch.Tensor, row: int) -> TopK:
        top, where = self._read(row)
        if sample.turns[-1].role != "assistant" or not sample.turns[-1].trained:
            raise BadSample(f"does not end with a reply that is trained, which {where} is for.")
        whole = self._encoder.encode(sample)  # `target_ids` may be cut, and do not show where replies begin.
        replies = self._replies_only.encode(sample) if self._encoder.train_on_prompt else whole
        places = replies.supervised.nonzero()[:, 0]
        places = places[max((places.diff() > 1).nonzero()[:, 0].tolist(), default=-1) + 1 :]
        reply = whole.input_ids[places]
        # Generation that ran into its limit wrote no end token. Every token that it did write is listed.
        is_unended = len(top) == len(reply) - 1 and bool((top.ids == reply[:-1, None]).any(1).all())
        if len(top) == len(reply) + 1 and not self._encoder.template.end_token:
            top = top[:-1]
        if not len(reply) or (len(top) != len(reply) and not is_unended):
            raise BadSample(
                f"has a last reply of {len(reply)} tokens, and {where} has {len(top)}. The logits are of other data "
                "or another tokenizer, or the reply splits otherwise than it was generated."
            )
        earlier = int(whole.supervised[: places[0]].sum())
        return TopK.join([TopK.unknown(earlier), top, TopK.unknown(len(target_ids))])[: len(target_ids)]

    def _read(self, row: int) -> tuple[TopK, str]:
        entry = self._lines[row if self._selected is None else int(self._selected[row])]
        where = f"line {entry.line} of {self._path}"
        try:
            tokens = parse_json(self._lines.read(entry))
            if not isinstance(tokens, list):
                raise TypeError
            k = max(map(len, tokens), default=0)
            ids = [[*map(int, token.keys()), *[-1] * (k - len(token))] for token in tokens]
            values = [[*map(float, token.values()), *[0.0] * (k - len(token))] for token in tokens]
        except BadSample as error:
            raise TeacherMismatch(f"{where} {error}") from None
        except (TypeError, ValueError, AttributeError):
            raise TeacherMismatch(f"{where} is not an array of {{token id: probability}} objects.") from None
        for index in (int(key) for token in tokens for key in token):
            if not 0 <= index < self.shared:
                raise TeacherMismatch(
                    f"{where} has token id {index}, and the student has {self.shared} tokens. "
                    "Use a teacher with the student's tokenizer."
                )
        probabilities = torch.tensor(values, dtype=torch.float64).view(len(tokens), k)
        if not ((probabilities >= 0).all() and (probabilities.sum(1) <= 1 + _ROUNDING).all()):
            raise TeacherMismatch(f"{where} has values that are not probabilities. Logits and logarithms are not read.")
        logprobs = probabilities.log()
        return TopK.with_remainder(torch.tensor(ids, dtype=torch.long).view(len(tokens), k), logprobs), where


def _scan(path: AnyPath, copy: IO[bytes], digest: Any) -> Iterator[RowLocation]:
    """Yields each line's place. The data files' scanner would take a line's array for a pack of rows."""
    with path.open("rb") as file:
        head = file.read(2)
    if head in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) or b"\0" in head:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    stop = 0
    with open_unpacked(path) as file:
        for number, line in enumerate(file, 1):
            start, stop = stop, stop + len(line)
            digest.update(line)
            if head == GZIP:
                copy.write(line)
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield RowLocation(start, stop, number)
