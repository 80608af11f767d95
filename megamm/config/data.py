"""The flags that say which rows a run reads, and how."""

from pathlib import Path
from typing import Any, Literal

from megamm.config.rules import (
    ANY_MODEL,
    CHECKED,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    RESTATED,
    UNCHECKED,
    Condition,
    excludes,
    needs,
)
from megamm.config.section import Section, flag, megatron
from megamm.storage import AnyPath, as_path

_ONE_SET = excludes("--data-path", "cannot be combined with --data-path. Use one or the other")
_NOT_WITH_MOCK = (
    *("--data-path", "--train-data-path", "--valid-data-path", "--test-data-path", "--train-epochs", "--streaming"),
    *("--media-root", "--lmdb-path", "--fetch-urls", "--data-columns", "--prompt", "--ignore-columns"),
)
_SHUFFLED = Condition("cannot be combined with --no-shuffle", lambda c: c.data.shuffle)
_SKIPS = Condition("needs --on-bad-sample skip, or --on-long-sample other than error", lambda c: c.data.skips_rows)


# fmt: off
class RowFlags(Section, reach=ANY_MODEL):
    """How a row and its media are read. Training and the commands that generate share them."""

    media_root: AnyPath | None = flag("--media-root DIR", "Where relative media paths start. Default: by the file.",
        parse=as_path)
    lmdb_path: Path | None = flag("--lmdb-path PATH", "The LMDB that rows' image_id points into, or a folder of them.")
    fetch_urls: bool = flag("--fetch-urls", "Download media that rows give as URLs.")
    storage_timeout: float = flag("--storage-timeout SECONDS", "How long a failing store is tried. Default: 60.",
        POSITIVE, default=60.0)
    columns: dict[str, Any] | None = flag("--data-columns JSON",
        """Field -> column, such as {"image": "scan", "question": "q", "answer": "a"}.""")
    prompt: str | None = flag("--prompt TEXT", "The question for rows that have none.")
    ignore_columns: tuple[str, ...] | None = flag("--ignore-columns NAME",
        "Leave these unread, with no notice or refusal.")
    cache_path: str | None = megatron("--data-cache-path DIR",
        "For indexes, lengths and downloads. Default: the user's cache.")

    @property
    def cache(self) -> Path | None:
        return Path(self.cache_path).expanduser() if self.cache_path else None


class DataFlags(RowFlags, topic="data", reach=ANY_MODEL):
    train: tuple[str, ...] | None = megatron("* --train-data-path PATH",
        "Files, folders, globs, URLs or Hub names, each after an optional weight.", _ONE_SET)
    valid: tuple[str, ...] | None = megatron("* --valid-data-path PATH", "The same, for validation.", _ONE_SET)
    test: tuple[str, ...] | None = megatron("--test-data-path PATH", "The same, scored once after training.", _ONE_SET)
    to_split: tuple[str, ...] | None = megatron("--data-path PATH",
        "One set that --split divides, in place of the three above.")
    split: str | None = megatron("--split A,B,C", "Shares of train, valid and test. Default: all rows train.",
        Condition("needs --data-path", lambda c: c.data.to_split or c.data.mock))
    skip_train: bool = megatron("* --skip-train", "Only score the held-out sets. Nothing trains, or is saved.",
        Condition("scores nothing with --eval-iters 0. Remove one", lambda c: c.steps.eval_iters != 0))
    mock: bool = megatron("--mock-data", "Random words and images in place of any data, to try a cluster.",
        *map(excludes, _NOT_WITH_MOCK))
    seq_length: int = megatron("* --seq-length N", "The most tokens in a pack of whole samples.", POSITIVE,
        required=True)
    num_workers: int = megatron("* --num-workers N", "Processes that read and decode, for each rank. Default: 2.",
        NOT_NEGATIVE, default=2)
    on_bad_sample: Literal["error", "skip"] = flag("--on-bad-sample", "For a row that cannot be read.", default="error")
    on_long_sample: Literal["error", "skip", "truncate", "split"] = flag("--on-long-sample ACTION",
        "For a row of more than --seq-length tokens: error, skip, truncate or split.", default="error")
    skipped_file: Path | None = flag("--skipped-file FILE",
        "Lists skipped and truncated rows. Default: by the metrics.", _SKIPS)
    max_skipped_fraction: float = flag("--max-skipped-fraction X",
        "End the run when more than this share of the rows read is skipped.", FRACTION, _SKIPS, default=0.1)
    reduced_decoding: bool = flag("--reduced-decoding", "Decode large JPEGs and videos smaller: faster, and not exact.",
        UNCHECKED, RESTATED)
    shuffle: bool = flag("--no-shuffle", "Take rows in file order.", dest="shuffle", default=True)
    packing: bool = flag("--no-packing", "One sample a pack.", CHECKED, dest="packing", default=True)
    streaming: bool = flag("--streaming", "Open shards as training reaches them, with no pass over the set.", CHECKED)
    streaming_shards: int = flag("--streaming-shards N", "Shards whose rows are mixed. Default: 8.", POSITIVE,
        needs("--streaming"), _SHUFFLED, default=8)
    streaming_rows: int = flag("--streaming-buffer-rows N", "Rows of those that are shuffled together. Default: 8192.",
        POSITIVE, needs("--streaming"), default=8192)
    streaming_cache_gib: float = flag("--streaming-cache-gib X", "The most that a node keeps of shards. Default: 32.",
        POSITIVE, needs("--streaming"), default=32.0)

    @property
    def skips_rows(self) -> bool:
        return self.on_bad_sample != "error" or self.on_long_sample != "error"
