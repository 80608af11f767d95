"""Each metric gives what its reference implementation or its definition does."""

import functools
import math
import random

import jiwer
import pytest

from megamm import UserError
from megamm.replies.metrics import figure, load_metrics


def scored(name, pairs):
    (metric,) = load_metrics("--eval-generate", [name]).values()
    return figure(metric(prediction, references) for prediction, *references in pairs)


def random_pairs():
    chance = random.Random(0)

    def changed(text):
        return "".join(chance.choice(["", "x", " ", x.upper()]) if chance.random() < 0.2 else x for x in text)

    texts = [" ".join(chance.choices(["cat", "a", "Dog", "猫が", "7"], k=chance.randint(0, 6))) for _ in range(200)]
    return [*((changed(text), text) for text in texts), ("more", ""), ("", "less")]


def test_error_rates_are_jiwers_over_the_whole_set():
    predictions, references = map(list, zip(*random_pairs(), strict=True))
    assert scored("cer", random_pairs()) == pytest.approx(jiwer.cer(references, predictions))
    assert scored("wer", random_pairs()) == pytest.approx(jiwer.wer(references, predictions))


@functools.cache
def edits(a, b):
    if not (a and b):
        return len(a + b)
    return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))


def test_anls_follows_its_definition():
    similarities = []
    for pair in random_pairs():
        a, b = (" ".join(text.lower().split()) for text in pair)
        distance = edits(a, b) / max(len(a), len(b), 1)
        similarities.append(1 - distance if distance < 0.5 else 0)
    assert scored("anls", random_pairs()) == pytest.approx(sum(similarities) / len(similarities))
    assert [scored("anls", [pair]) for pair in (("ab", "ax"), ("Paris", "Rome", "pariz"))] == [0, 0.8]


def test_exact_match_ignores_only_reasoning_and_outer_white_space():
    right = [(" 7\n", "7"), ("<think>\n8\n</think>\n\n7", "7"), ("seven", "7", "seven")]
    assert (scored("exact-match", right), scored("exact-match", [("A", "a"), ("a  b", "a b"), ("7.", "7")])) == (1, 0)


@pytest.mark.parametrize(
    ("prediction", "reference", "wanted"),
    [
        ("[0, 0, 10, 10]", "[5, 0, 15, 10]", 1 / 3),
        ("<|box_start|>(0,0),(10,10)<|box_end|>", '{"bbox_2d": [0, 0, 10.0, 20]}', 1 / 2),
        ("[20, 20, 30, 30] [0, 0, 10, 10]", "[[0, 0, 10, 10], [20, 20, 30, 40]]", 3 / 4),
        ("[0, 0, 10, 10] [0, 0, 10, 10]", "[0, 0, 10, 10]", 1 / 2),
        ("[10, 10, 0, 0]", "[0, 0, 10, 10]", 0),
        ("[1, 1, 1, 1]", "[1, 1, 1, 1]", 0),
        ("nothing", "[0, 0, 10, 10]", 0),
        ("[0, 0, 10, 10]", "nothing", math.nan),
    ],
)
def test_iou_pairs_the_boxes(prediction, reference, wanted):
    assert scored("iou", [(prediction, reference)]) == pytest.approx(wanted, nan_ok=True)


@pytest.mark.parametrize("name", ["bleu", "absent_module:f", "math:absent", "math:pi", "math:sqrt", "any:my_loss"])
def test_a_name_that_is_no_metric_is_refused(name):
    with pytest.raises(UserError, match=f"--eval-generate {name}"):
        load_metrics("--eval-generate", [name])


def test_a_function_must_return_a_number():
    assert scored("operator:contains", [(" a b", "a"), ("b", "a")]) == 0.5
    with pytest.raises(UserError, match="must return a number"):
        scored("operator:add", [("a", "b")])
