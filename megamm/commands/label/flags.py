"""The command line of `megamm label`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from megamm.commands.shared_flags import SHARED_HELP, SKIPS, new_parser
from megamm.config.data import RowFlags
from megamm.config.model import ProcessorFlags
from megamm.config.refusals import raise_any
from megamm.config.rules import FRACTION, NOT_NEGATIVE, POSITIVE, must_be, needs
from megamm.config.section import Changes, Section, flag
from megamm.errors import UserError
from megamm.flags.config_file import flags_in, with_config_file
from megamm.flags.easydistill import Job, labelling_settings
from megamm.flags.parsing import add_flags, apply_changes, refuse
from megamm.flags.path_flags import check_path_flags
from megamm.flags.rules import check_rules

_SERVER, _GENERATE, _TOP_K = needs("--teacher-url"), needs("--generate"), needs("--top-k")
_SAMPLING = needs("--temperature", "needs --generate and a --temperature above 0")


# fmt: off
class ReplyFlags(Section, topic="replies"):
    generate: bool = flag("--generate", "Write the data with the teacher's last reply.")
    file: Path | None = flag("--replies-file FILE", "Default: replies.jsonl in --output.", _GENERATE)
    system_prompt: str | None = flag("--system-prompt TEXT", "For rows that have none.", _GENERATE)
    max_new_tokens: int = flag("--max-new-tokens N", "A reply that is cut there is kept. Default: 512.", POSITIVE,
        _GENERATE, default=512)
    temperature: float = flag("--temperature", "Default: 0, greedy.", NOT_NEGATIVE, _GENERATE, default=0.0)
    top_p: float | None = flag("--top-p P", "Nucleus.", must_be("above 0 and at most 1", lambda x: 0 < x <= 1),
        _SAMPLING)
    top_k: int | None = flag("--sample-top-k K", "Sample among the K likeliest tokens.", POSITIVE, _SAMPLING)
    seed: int = flag("--seed", "Each row draws from a stream of its own. Default: 1234.", POSITIVE, _SAMPLING,
        default=1234)


class LocalFlags(ProcessorFlags, topic="a teacher that runs here"):
    bf16: bool = flag("--bf16", "Default: fp32.")
    shard: bool = flag("--shard-teacher", "Split the decoder's layers over torchrun's ranks.")
    micro_batch_size: int = flag("--micro-batch-size N", "Rows a rank. Default: 8.", POSITIVE, default=8)
    seq_length: int | None = flag("--seq-length N", "The most tokens of a row, or of a prompt. Default: any.", POSITIVE)
    on_long_sample: Literal["error", "skip"] = flag("--on-long-sample", "For a row of more than that.",
        needs("--seq-length"), default="error")


class ServerFlags(Section, topic="a server"):
    url: str | None = flag("--teacher-url URL", "An OpenAI-compatible API, such as http://host:8000/v1.")
    api_key: str | None = flag("--api-key KEY",
        "Default: $OPENAI_API_KEY, which other users of the machine cannot see.", _SERVER)
    concurrency: int = flag("--concurrency N", "Requests at once. Default: 16.", POSITIVE, _SERVER, default=16)
    retries: int = flag("--retries N", "After a broken connection, a time-out, or 408, 409, 429 or 5xx. Default: 8.",
        NOT_NEGATIVE, _SERVER, default=8)
    timeout: float = flag("--request-timeout SECONDS", "Default: 600.", POSITIVE, _SERVER, default=600.0)
    extra_body: dict[str, Any] | None = flag("--extra-body JSON", "More fields for each request. null removes one.",
        _SERVER)


class InputFlags(RowFlags, topic="data, as in training"):
    on_bad_sample: Literal["error", "skip"] = flag("--on-bad-sample", "For a row that cannot be read.", default="error")
    max_skipped_fraction: float = flag("--max-skipped-fraction X", "Stop when more is skipped.", FRACTION, SKIPS,
        default=0.1)


class LabelFlags(Section):
    CHANGES = Changes(
        help=SHARED_HELP,
        usage="%(prog)s --teacher-model T --data-path F --output DIR [--top-k K] [--generate] [flags]",
        description="Writes a teacher's top-k log-probabilities, its replies, or both. The same command resumes.",
    )

    teacher: str | None = flag("--teacher-model NAME_OR_DIR",
        "A Hub name or a folder; with --teacher-url, the served name.")
    data: tuple[str, ...] = flag("--data-path PATH", "Files, folders or globs.", required=True)
    output: Path = flag("--output DIR", "A new folder, or one to resume.", required=True)
    config_file: str | None = flag("--config FILE", "YAML of flag names and values, or an EasyDistill job.")
    top_k: int | None = flag("--top-k K", "Store the K likeliest tokens. Default without --generate: 64.", POSITIVE)
    kd_temperature: float = flag("--kd-temperature T", "Of the stored values. Default: 1.", POSITIVE, _TOP_K,
        default=1.0)
    train_on_prompt: bool = flag("--train-on-prompt", "Store them for all text, for a run with this flag.", _TOP_K)
    replies: ReplyFlags = ReplyFlags()
    local: LocalFlags = LocalFlags()
    server: ServerFlags = ServerFlags()
    rows: InputFlags = InputFlags()
    is_bf16_implied: bool = False  # by an EasyDistill job, and not typed
# fmt: on


def parse_flags(argv: Sequence[str]) -> LabelFlags:
    add_flags(parser := new_parser("label"), LabelFlags().sections())
    apply_changes(parser, LabelFlags.CHANGES)

    def check_name(name: str) -> None:
        if name not in parser._option_string_actions:
            refuse(f"{name} is not a flag of megamm label")

    jobs: list[Job] = []

    def translate(job: Job) -> dict[str, Any]:
        jobs.append(job)
        settings = labelling_settings(job)
        if "--teacher-url" in flags_in(argv) or "teacher-url" in settings:  # A server has a dtype of its own.
            settings.pop("bf16", None)
        return settings

    words, refusals = with_config_file(argv, parser._option_string_actions, check_name, translate)
    raise_any(refusals)
    given = set(flags_in(words))
    # A server may name its models as it likes.
    check_path_flags(parser, exempt=["--teacher-model"] if "--teacher-url" in given else [])
    flags = LabelFlags().read(vars(parser.parse_args(words)))
    if flags.server.url:
        if local := given & {"--top-k", *LocalFlags.FLAGS}:
            raise UserError(f"{min(local)} needs a teacher that runs here. Remove it or --teacher-url.")
        _check_extra_body(flags.server.extra_body or {})
        flags = flags.with_values(generate=True)
    elif not flags.teacher:
        raise UserError("give the teacher with --teacher-model or --teacher-url.")
    elif flags.top_k is None and not flags.replies.generate:
        flags = flags.with_values(top_k=64)
    check_rules(flags, given)
    return replace(flags, is_bf16_implied=bool(jobs) and flags.local.bf16 and "--bf16" not in flags_in(argv))


def _check_extra_body(body: dict[str, Any]) -> None:
    if own := body.keys() & {"model", "messages", "stream", "n"}:
        raise UserError(f"--extra-body sets `{min(own)}`, which megamm label must decide itself. Remove that field.")
    if not isinstance(body.get("chat_template_kwargs"), dict | None):
        raise UserError("--extra-body has `chat_template_kwargs` that are no JSON object. Write them as one.")
