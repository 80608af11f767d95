"""From the scores of single replies to the figures of a set and of its sources."""

from collections.abc import Collection, Mapping, Sequence

from megamm.data.sources.dataset import Dataset, Source
from megamm.errors import UserError
from megamm.replies.metrics import Metric, Score, figure

type RowScores = dict[str, Score]  # by metric. It is empty for a row that is not scored.


def score_row(metrics: Mapping[str, Metric], prediction: str, references: Sequence[str], where: str) -> RowScores:
    try:
        return {key: metric(prediction, references) for key, metric in metrics.items()}
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def shown_scores(scores: RowScores) -> dict[str, float | None]:
    return {key: score.total / score.weight if score.weight else None for key, score in scores.items()}


def source_of(dataset: Dataset, row: int) -> Source:
    return next(source for source, rows in zip(dataset.sources, dataset.ranges, strict=True) if row in rows)


def set_figures(dataset: Dataset, keys: Collection[str], scores: Mapping[int, RowScores]) -> dict[str, float]:
    """Returns each metric, also as `metric/source` if there are several. `scores` are by row. NaN: no row counts."""
    by_source = [[own for row, own in scores.items() if own and row in rows] for rows in dataset.ranges]
    figures = {}
    for key in keys:
        figures[key] = figure(own[key] for rows in by_source for own in rows)
        if len(dataset.sources) > 1:
            parts = [figure(own[key] for own in rows) for rows in by_source]
            figures |= {f"{key}/{one.name}": part for one, part in zip(dataset.sources, parts, strict=True)}
            if dataset.weights:
                figures[key] = dataset.weighted_mean(parts)
    return figures
