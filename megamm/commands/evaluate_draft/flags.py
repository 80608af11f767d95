"""The command line of `megamm evaluate-draft`."""

from collections.abc import Sequence

from megamm.commands.shared_flags import SHARED_HELP, new_parser
from megamm.config.data import RowFlags
from megamm.config.model import ProcessorFlags
from megamm.config.rules import POSITIVE, must_be
from megamm.config.section import Changes, Section, flag
from megamm.flags.parsing import parse_command
from megamm.flags.rules import check_rules


class InputFlags(RowFlags, ProcessorFlags, topic="as in training; the default is the processor beside the draft"):
    pass


class EvaluationFlags(Section):
    CHANGES = Changes(
        help=SHARED_HELP,
        usage="%(prog)s --hf-model M --draft DIR --data-path F [--json] [flags]",
        description="Decodes each row's last reply greedily, with the draft and without, and compares the two.",
    )

    model: str = flag("--hf-model NAME_OR_DIR", "The target.", required=True)
    revision: str | None = flag("--hf-revision REV", "Its branch, tag or commit on the Hub.")
    draft: str = flag("--draft NAME_OR_DIR", "An exported draft, in either layout.", required=True)
    data: tuple[str, ...] = flag("--data-path PATH", "Prompts, or conversations.", required=True)
    max_new_tokens: int = flag("--max-new-tokens", "Default: 256.", must_be("above 1", lambda x: x > 1), default=256)
    max_samples: int | None = flag("--max-samples N", "Only the first N rows.", POSITIVE)
    bf16: bool = flag("--bf16", "Default: fp32.")
    json: bool = flag("--json", "Print one JSON object.")
    inputs: InputFlags = InputFlags()


def parse_flags(argv: Sequence[str]) -> EvaluationFlags:
    check_rules(flags := parse_command(EvaluationFlags(), new_parser("evaluate-draft"), argv))
    return flags
