"""Writes everything of a model but its weights, with a config that tells of what the run added."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megamm.checkpoint.draft_format import write_draft_config
from megamm.checkpoint.peft_format import write_config
from megamm.models.architecture import Architecture


def amended(config: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    config = copy.deepcopy(config)
    if architecture.mtp_depths:  # Inference engines build as many layers as this says.
        outer = config.get("thinker_config", config)
        text = outer.get("text_config", outer)
        text["mtp_num_hidden_layers"] = max(architecture.mtp_depths, text.get("mtp_num_hidden_layers") or 0)
    if labels := architecture.labels:
        config.pop("num_labels", None)
        config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        config["label2id"] = {label: index for index, label in enumerate(labels)}
        config["problem_type"] = "single_label_classification"
    if architecture.classifier_class:
        config["architectures"] = [architecture.classifier_class]
    return config


def amending(describe: Callable[[Path], None], architecture: Architecture, base: str | None) -> Callable[[Path], None]:
    """`base` is where the weights under an adapter are."""

    def describe_and_amend(folder: Path) -> None:
        describe(folder)
        config = json.loads((folder / "config.json").read_bytes())
        if (changed := amended(config, architecture)) != config:
            (folder / "config.json").write_text(json.dumps(changed, indent=2))
        if architecture.lora:
            write_config(folder, architecture, base)
        if architecture.draft:
            write_draft_config(folder, architecture.draft, architecture.config.dtype)

    return describe_and_amend
