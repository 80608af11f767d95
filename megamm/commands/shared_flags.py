"""What the command lines that generate share. Their flags for rows and the processor mean what they do in training."""

import argparse

from megamm.config.rules import Condition
from megamm.flags.parsing import refuse

SHARED_HELP = {  # where training's does not fit
    "--processor-kwargs": "Processor settings.",
    "--chat-template": "In place of the processor's.",
    "--trust-remote-code": "Run code from the model's folder.",
    "--data-cache-path": "For indexes and downloads.",
}
SKIPS = Condition(
    "needs a policy of skip", lambda c: "skip" in (c.value_of("--on-bad-sample"), c.value_of("--on-long-sample"))
)


def new_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"megamm {command}", allow_abbrev=False)
    vars(parser)["error"] = refuse
    return parser
