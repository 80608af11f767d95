"""The command line of `megamm evaluate-draft`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megamm.commands.label.flags import bounded, json_object, refuse
from megamm.errors import UserError


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="megamm evaluate-draft",
        usage="%(prog)s --hf-model M --draft DIR --data-path F [--json] [flags]",
        description="Decodes each row's last reply greedily, with the draft and without, and compares the two.",
        allow_abbrev=False,
    )
    vars(parser)["error"] = refuse
    count = bounded(int, "above 0", lambda x: x > 0)
    add = parser.add_argument
    add("--hf-model", required=True, metavar="NAME_OR_DIR", help="The target.")
    add("--draft", required=True, metavar="NAME_OR_DIR", help="An exported draft, in either layout.")
    add("--data-path", nargs="+", required=True, metavar="PATH", help="Prompts, or conversations.")
    add("--max-new-tokens", type=bounded(int, "above 1", lambda x: x > 1), default=256, help="Default: 256.")
    add("--max-samples", type=count, metavar="N", help="Only the first N rows.")
    add("--bf16", action="store_true", help="Default: fp32.")
    add("--json", action="store_true", help="Print one JSON object.")

    add = parser.add_argument_group("as in training; the default is the processor beside the draft").add_argument
    add("--processor-kwargs", type=json_object, metavar="JSON", help="Processor settings.")
    add("--max-pixels", type=count, metavar="N", help="Scale images and frames down to at most N pixels.")
    add("--chat-template", metavar="FILE_OR_TEXT", help="In place of the processor's.")
    add("--trust-remote-code", action="store_true", help="Run code from the target's folder.")
    add("--media-root", type=Path, metavar="DIR", help="Where relative media paths start. Default: by the file.")
    add("--lmdb-path", type=Path, metavar="PATH", help="The LMDB that rows' image_id points into, or a folder of them.")
    add("--fetch-urls", action="store_true", help="Download media that rows give as http(s) URLs.")
    add("--data-cache-path", type=Path, metavar="DIR", help="For indexes and downloads.")
    args = parser.parse_args(argv)
    if args.media_root is not None and not args.media_root.is_dir():
        raise UserError(f"--media-root {args.media_root} is not a folder. Check the path.")
    return args
