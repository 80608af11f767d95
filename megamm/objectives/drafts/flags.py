"""The command line of pretrain_draft.py: what it adds to that of pretrain_vlm.py, and what it takes away."""

from collections.abc import Iterator
from typing import Literal

from megamm.config import Config
from megamm.config.rules import NOT_NEGATIVE, excludes, must_be, needs
from megamm.config.section import Changes, Section, flag
from megamm.objectives.distillation.flags import DistillationFlags

DRAFT_FORMATS = ("z-lab", "transformers")

_REASONS: dict[tuple[str, ...], str] = {
    ("--lora-", "--merge-lora"): "a draft trains in full. For a target with an adapter, merge that first",
    ("--add-tokens",): "a draft uses its target's embedding and head. Add the tokens when training the target",
    ("--teacher-",): "the target is the teacher. Use --kd-ratio",
    (
        "--kd-on-policy",
        "--kd-max-",
        "--kd-sample-",
        "--kd-generate-",
    ): "it learns the target's replies, and writes none",
    ("--task", "--num-labels", "--label-names", "--mtp-"): "a draft has an objective of its own",
    ("--freeze", "--component-lr", "--moe-aux-loss-coeff"): "the target is frozen, and all of the draft trains",
    ("--moe-z-loss", "--moe-router-enable", "--moe-router-bias"): "the target's routers are frozen",
    ("--loss-normalization",): "its slots are weighted by --draft-loss-decay",
}
_ONE_OR_MORE = must_be("1 or more", lambda x: x >= 1)


# fmt: off
class DraftFlags(Section, topic="the draft"):
    CHANGES = Changes(
        defaults={"--kd-ratio": 0.0},
        help={"--kd-ratio": "The share of the divergence from the target. Default: 0."},
        refuses={starts: f"does not apply to a draft: {why}. Remove the flag" for starts, why in _REASONS.items()},
        description="Trains a DFlash draft for a frozen Hugging Face model, which --hf-model names.",
    )

    layers: int | None = flag("--draft-layers N", "They have Qwen3's form and the target's sizes. Default: 5.",
        _ONE_OR_MORE)
    block_size: int | None = flag("--draft-block-size B", "An anchor and B - 1 proposed tokens. Default: 16.",
        must_be("2 or more", lambda x: x >= 2))
    anchors: int = flag("--draft-anchors N", "The most blocks of a sample. Default: 512.", _ONE_OR_MORE, default=512)
    loss_decay: float | None = flag("--draft-loss-decay G",
        "Slot k weighs exp((1 - k) / G). Default: 7, 5 and 4 at B 16, 10 and 8, and interpolated.",
        must_be("above 0; inf weighs slots alike", lambda x: x > 0))
    taps: tuple[int, ...] | None = flag("--draft-taps LAYER",
        "The target's layers whose outputs it reads, from 0. Default: one a draft layer, evenly spaced.")
    mask_token_id: int | None = flag("--draft-mask-token-id ID",
        "Its embedding fills the slots to be proposed. Default: a special token that replies lack.", NOT_NEGATIVE)
    init: Literal["random", "target"] | None = flag("--draft-init",
        "target: copy its last layers, unless they have experts or linear attention. Default: random.",
        excludes("--draft-load", "contradicts --draft-load. Remove one"))
    load: str | None = flag("--draft-load NAME_OR_DIR", "A draft to start from. Its config sets the defaults.")
    format: str | None = flag("--draft-format", "The layout of --export-hf. Default: z-lab.", needs("--export-hf"),
        choices=DRAFT_FORMATS)

    def problems(self, config: Config) -> Iterator[str]:
        idle = config.given & {"--kd-temperature", "--kd-loss"}
        if idle and not config.of(DistillationFlags).ratio:
            yield f"{min(idle)} needs a --kd-ratio above 0."
