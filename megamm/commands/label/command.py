"""The loop of `megamm label`. In each round the ranks share the next rows, and rank 0 writes what they made."""

import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from tqdm import tqdm

from megamm.commands.label.flags import LabelFlags, parse_flags
from megamm.commands.label.job import LabelJob, open_job
from megamm.commands.label.output import SKIPPED, Output, was_begun_in_fp32
from megamm.commands.label.server import ServedTeacher
from megamm.commands.label.teacher import LocalTeacher
from megamm.data.cache import cache_folder
from megamm.data.loader.skipped_rows import Counts, Policy, SkippedRows
from megamm.data.media.access import open_media
from megamm.data.sample import Url
from megamm.data.sources.formats.rows import parse_row
from megamm.data.sources.formats.writing import row_of
from megamm.errors import UserError
from megamm.parallel.agreement import errors_shared, host_group
from megamm.replies.rows import Row, apply_policy, prompt_of, say
from megamm.storage import RemotePath

_TIMEOUT = timedelta(hours=3)  # One rank may still be downloading a teacher, or waiting for a server.
_BATCHES_A_ROUND = 4  # on each rank. More leave less padding, and hold more back from being saved.


def run(argv: Sequence[str]) -> None:
    flags = parse_flags(argv)
    with _ranks(flags) as (device, group), contextlib.ExitStack() as stack:
        if flags.is_bf16_implied:
            flags = _as_begun(flags, group)
        with errors_shared(group):
            job = open_job(flags, device, group, stack)
            output = Output(job, stack) if group.rank() == 0 else None
        try:
            _label_all(job, output, group)
        except torch.OutOfMemoryError:
            remedies = "Lower --micro-batch-size or --max-pixels, or pass --bf16 or --shard-teacher"
            raise UserError(f"{device} is out of memory. {remedies}.") from None
        finally:
            if output:
                output.save()
        with errors_shared(group):
            if output:
                _finish(job, output)


@contextlib.contextmanager
def _ranks(flags: LabelFlags) -> Iterator[tuple[torch.device, dist.ProcessGroup]]:
    """Yields this rank's device, and a gloo group of all ranks."""
    device = torch.device("cpu")
    if torch.cuda.is_available() and not flags.server.url:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" and flags.local.shard else "gloo"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group(backend, timeout=_TIMEOUT)
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield device, host_group(_TIMEOUT)
    finally:
        dist.destroy_process_group()


def _as_begun(flags: LabelFlags, group: dist.ProcessGroup) -> LabelFlags:
    """Lets a job that began in fp32 go on in it. Only rank 0 is sure to see the folder."""
    in_fp32 = torch.tensor(int(group.rank() == 0 and was_begun_in_fp32(flags.output)))
    dist.broadcast(in_fp32, 0, group)
    if in_fp32 and group.rank() == 0:
        say(f"notice: {flags.output} was begun in fp32, so the teacher stays in fp32")
    return flags.with_values(bf16=not in_fp32)


def _label_all(job: LabelJob, output: Output | None, group: dist.ProcessGroup) -> None:
    counts = torch.tensor([output.state.rows, output.state.skipped] if output else [0, 0])
    dist.broadcast(counts, 0, group)
    done, skipped = counts.tolist()
    flags, total, step = job.flags, len(job.dataset), _BATCHES_A_ROUND * job.batch_size * group.size()
    if done == total:
        return
    with errors_shared(group):
        teacher = job.load()
    skip_bad, skip_long = flags.rows.on_bad_sample == "skip", flags.local.on_long_sample == "skip"
    policy = Policy(skip_bad, skip_long, flags.rows.max_skipped_fraction, say, can_truncate=False)
    skipped_rows = SkippedRows("input", total, policy)
    skipped_rows.counts = Counts(done, skipped)
    with tqdm(desc="labelling", total=total, initial=done, unit="row", disable=output is None) as bar:
        for start in range(done, total, step):
            numbers = range(start, min(start + step, total))
            with errors_shared(group):
                mine = [_read(job, number) for number in numbers[group.rank() :: group.size()]]
            with errors_shared(group):  # apart, because a sharded teacher has collectives of its own
                _label(job, teacher, mine)
            gathered: list[list[Row]] = [[] for _ in range(group.size())]
            dist.gather_object(mine, gathered if output else None, dst=0, group=group)
            with errors_shared(group):
                if output:
                    rows = sorted((row for held in gathered for row in held), key=lambda row: row.number)
                    findings = apply_policy(skipped_rows, job.dataset, rows)
                    if skipped_rows.counts.skipped == total:
                        raise UserError(f"all {total:,} rows were skipped. Mend the data. The last: {findings[-1]}")
                    output.add(rows, findings)
            bar.update(len(numbers))


def _read(job: LabelJob, number: int) -> Row:
    row, replies = Row(number), job.flags.replies
    with row.failing():
        sample = row.read(job.dataset)
        row.sample = prompt_of(sample, replies.system_prompt) if replies.generate else sample
        for media in row.sample.media:
            if isinstance(media.source, Url):
                open_media(media).close()  # downloads it
    return row


def _label(job: LabelJob, teacher: LocalTeacher | ServedTeacher, rows: list[Row]) -> None:
    if job.flags.replies.generate:
        teacher.reply([row for row in rows if row.sample])
        locator = job.dataset.sources[0].files[0].locator  # The written paths are absolute, so any will do.
        locator = replace(locator, downloads=cache_folder(job.flags.rows.cache) / "downloads")  # Each URL was allowed.
        for row in rows:
            with row.failing():
                if row.sample:
                    row.line = _line(row_of(row.sample))
                    row.sample = parse_row(json.loads(row.line), locator)  # as training will read it
    if job.manifest:
        assert isinstance(teacher, LocalTeacher)
        teacher.score([row for row in rows if row.sample], job.manifest.k)
    for row in rows:
        row.sample = None  # Rank 0 has no use for it.


def _line(row: dict) -> str:
    """Returns JSON that is readable in any language. Half of a surrogate pair has no UTF-8, and keeps its escape."""
    return json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode() + "\n"


def _finish(job: LabelJob, output: Output) -> None:
    output.finish()
    flags, state = job.flags, output.state
    print(f"labelled {state.rows - state.skipped:,} of {state.rows:,} rows")
    if state.skipped:
        print(f"skipped {state.skipped:,}, which {flags.output / SKIPPED} lists")
    if state.unended:
        extra = flags.server.extra_body or {}
        limit = f"--max-new-tokens {flags.replies.max_new_tokens}"
        if extra.keys() & {"max_tokens", "max_completion_tokens"}:
            limit = "the limit of --extra-body"
        print(f"{state.unended:,} replies were cut at {limit}")
    data = ["--train-data-path", job.replies] if job.replies else []
    if data and any(isinstance(file.locator.root, RemotePath) for one in job.dataset.sources for file in one.files):
        data.append("--fetch-urls")  # The replies name their media by its URLs.
    logits = ["--teacher-logits", flags.output, "--kd-temperature", flags.kd_temperature] if job.manifest else []
    print("train with:", shlex.join(map(str, data + logits)))
