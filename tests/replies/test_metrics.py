"""Each metric gives what its reference implementation does."""

import json
import math
import random

import jiwer
import pytest
import torch
from anls import anls_score
from torchvision.ops import box_iou

from megamm import UserError
from megamm.families.boxes import QWEN, BoxFormat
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


def test_anls_is_the_anls_packages_for_each_row():
    chance, pairs = random.Random(1), random_pairs()
    rows = [(prediction, reference, *(x for _, x in chance.sample(pairs, 2))) for prediction, reference in pairs]
    rows += [
        *pairs,
        ("ab", "ax"),
        ("Strase", "Straße"),
        ("\N{LATIN SMALL LIGATURE FI}nal", "final"),
        ("a\tb\n", "A  b"),
    ]
    wanted = [anls_score(prediction, list(answers)) for prediction, *answers in rows]
    assert [scored("anls", [row]) for row in rows] == pytest.approx(wanted)
    assert {0, 1} < set(wanted)


def test_iou_is_torchvisions_in_each_format_that_a_model_writes():
    chance = random.Random(0)

    def box(left):
        x, y = left + chance.randint(0, 30), chance.randint(0, 30)
        return [x, y, x + chance.randint(1, 60), y + chance.randint(1, 60)]

    def written(boxes):
        style = chance.choice([BoxFormat(), QWEN, BoxFormat(box="<box>[[{}]]</box>", separator=","), None])
        if style is None:
            return json.dumps([{"bbox_2d": [float(x) for x in one], "label": "a 2"} for one in boxes], indent=4)
        return " and 1 more ".join(style.write([one[:2], one[2:]]) for one in boxes)

    for _ in range(100):  # Each object has a strip of its own, so there is one right way to pair them.
        wanted, found = ([box(100 * n) for n in range(chance.randint(least, 4))] for least in (1, 0))
        overlaps = box_iou(torch.tensor(found).view(-1, 4).double(), torch.tensor(wanted).double())
        chance.shuffle(found)
        mean = float(overlaps.diagonal().sum()) / max(overlaps.shape)
        assert scored("iou", [(written(found), written(wanted))]) == pytest.approx(mean)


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
