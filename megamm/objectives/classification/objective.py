"""Classification: the last token of a sample predicts its row's `label`, through a head of its own."""

import dataclasses
import functools

import torch.nn.functional as F

from megamm.config.data import DataFlags
from megamm.data.sources.paths import class_names
from megamm.errors import UserError
from megamm.models.outputs import Outputs, Scores, weighted
from megamm.models.streams import HIDDEN
from megamm.objectives.classification.encoding import LabelEncoder
from megamm.objectives.classification.flags import ClassificationFlags
from megamm.objectives.classification.head import Classifier
from megamm.objectives.classification.plain import plain_classification
from megamm.objectives.objective import Objective, Setup

from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region


def classification(objective: Objective, setup: Setup) -> Objective:
    labels, source, seq_length = _labels(setup), setup.start.source, setup.config.data.seq_length
    return dataclasses.replace(
        objective,
        architecture=objective.architecture.with_addition(Classifier(labels)),
        encoder=lambda: LabelEncoder(setup.processor(), source.family, source.skeleton, labels, seq_length),
        score=_score,
        plain=(*objective.plain, functools.partial(plain_classification, len(labels))),
        loss_bytes=lambda *sizes: 0,
        validated=("accuracy",),
    )


def _score(outputs: Outputs) -> Scores:
    batch, rows = outputs.batch, outputs.streams[HIDDEN].squeeze(0)
    if outputs.stage.layout.sequence_parallel:  # The head is whole on every rank, so their gradients are alike.
        rows = gather_from_sequence_parallel_region(rows, False, group=outputs.head.group)
    logits = F.linear(rows.index_select(0, batch.predicting), outputs.head.weight).float()
    accuracy = weighted(logits.argmax(1) == batch.targets, batch.weights)
    return Scores(F.cross_entropy(logits, batch.targets, reduction="none"), {"accuracy": accuracy})


def _labels(setup: Setup) -> tuple[str, ...]:
    flags, source, resumed = setup.flags(ClassificationFlags), setup.start.source, setup.start.resumed
    earlier = tuple(resumed.manifest.get("model", {}).get("labels", ())) if resumed else ()
    names = flags.names
    if not names and earlier == _numbered(flags.count or 0):  # It goes on so, whatever the data calls the classes.
        names = earlier
    if source.config.problem_type == "single_label_classification":
        saved = tuple(name for _, name in sorted(source.config.id2label.items()))
        numbered = _numbered(flags.count or len(names or saved))
        if len(numbered) != len(saved) or saved not in (names or saved, numbered):
            raise UserError(
                f"{source.name} has a head for the labels {', '.join(saved)}. Leave --label-names and --num-labels "
                "out to keep it, or start from a model without one."
            )
        return names or saved
    if names:
        return names
    in_data = _names_in_data(setup.config.data, bool(flags.count))
    if len(in_data) > 1 and flags.count in (None, len(in_data)):
        return in_data
    if not flags.count:
        raise UserError("--task classification needs --num-labels, or --label-names.")
    return _numbered(flags.count)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _names_in_data(data: DataFlags, has_count: bool) -> tuple[str, ...]:
    """Returns the names of the training data's `ClassLabel` feature, if it has one."""
    mapped = {str(name).strip().lower(): column for name, column in (data.columns or {}).items()}
    flag = "--data-path" if data.to_split else "--train-data-path"
    try:
        return class_names(flag, data.to_split or data.train or [], str(mapped.get("label", "label")))
    except UserError:
        if has_count:  # Planning needs no data, and a script's own provider may read the flags otherwise.
            return ()
        raise
