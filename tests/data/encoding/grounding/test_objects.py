"""Declared boxes and points, from the row to the model's text."""

import base64
import collections
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from megamm.commands.inspect.view import view_row
from megamm.commands.label import command
from megamm.commands.label.server import _with_names
from megamm.data.encoding.encoder import Encoder
from megamm.data.encoding.grounding.writing import write_objects
from megamm.data.encoding.group import Group
from megamm.data.encoding.reference import encode_for_reference
from megamm.data.sample import MaskedText
from megamm.data.setup import DataSetup
from megamm.data.sources.formats.writing import row_of
from megamm.errors import BadSample, TeacherMismatch
from megamm.families import FAMILIES
from megamm.families.boxes import BoxFormat
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.objectives.distillation.stored.reader import StoredLogits
from megamm.objectives.distillation.stored.sample_key import sample_key
from megamm.replies.rows import prompt_of
from tests.support.conversations import write_rows
from tests.support.labels import dialogue
from tests.support.rows import parsed

KITE = {"ref": ["kite"], "bbox": [[100, 60, 500, 450]]}
QWEN = "<|object_ref_start|>kite<|object_ref_end|><|box_start|>{}<|box_end|>"
HY = "<\uff5chy_place\u2581holder\u2581no\u2581{}\uff5c>".format


def picture(size=(800, 600), orientation=1, marked=None):
    image, exif = Image.new("RGB", size), Image.Exif()
    exif[0x0112] = orientation
    if marked:
        image.paste("white", marked)
    image.save(file := io.BytesIO(), "PNG", exif=exif)
    return file.getvalue()


def row(reply="<ref-object><bbox>", objects=KITE, images=None, question="where"):
    images = images or [picture()]
    return dialogue("<image>" * len(images) + question, reply, images=images, objects=objects)


def plainly(given):
    sample, notice = write_objects(parsed(given), BoxFormat(), None)
    return sample.turns[-1].parts[0], notice


def limited(tiny, name, pixels):
    source = open_source(str(tiny(name)))
    return Encoder(load_processor(source, max_pixels=pixels), source.family, source.skeleton)


@pytest.mark.parametrize(
    ("models", "text"),
    [
        ("qwen2_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_omni_moe", QWEN.format("(125,100),(625,750)")),
        ("qwen2_5_vl qwen2_5_omni", QWEN.format("(14,8),(70,63)")),
        ("internvl", "<ref>kite</ref><box>[[125, 100, 625, 750]]</box>"),
        ("glm4v", "kite[[125,100,625,750]]"),
        ("hunyuan_vl", f"{HY(112)}kite{HY(113)}{HY(110)}(125,100),(625,750){HY(111)}"),
        ("llava gemma3", "kite[125, 100, 625, 750]"),
    ],
)
def test_each_model_has_its_own_convention(models, text):
    for model in models.split():
        sample, notice = write_objects(parsed(row()), FAMILIES[model].boxes, lambda image: (112, 84))
        assert (sample.turns[-1].parts, notice) == ((text,), "")


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen2_5_omni"])
@pytest.mark.parametrize("pixels", [10_000, 40_000])
def test_pixels_are_those_of_the_image_that_the_stock_processor_makes(tiny, name, pixels):
    encoder = limited(tiny, name, pixels)
    images = encoder.processor.image_processor
    height, width = (images([Image.new("RGB", (800, 600))])["image_grid_thw"][0][1:] * images.patch_size).tolist()
    assert width * height <= pixels
    text = QWEN.format(f"({round(width / 8)},{round(height / 10)}),({round(width * 5 / 8)},{round(height * 3 / 4)})")
    assert encoder.grounded(parsed(row())).turns[-1].parts == (text,)
    assert encoder.encode(parsed(row())).input_ids.equal(encoder.encode(parsed(row(text, None))).input_ids)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_turns_with_its_image(orientation):
    image = picture((100, 50), orientation, marked=(10, 5, 40, 30))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(image)))
    wanted = [value * 1000 // side for value, side in zip(upright.getbbox(), upright.size * 2, strict=True)]
    for objects in ({"bbox": [[10, 5, 40, 30]]}, {"bbox": [[0.1, 0.1, 0.4, 0.6]], "bbox_type": "norm1"}):
        text, notice = plainly(row("<bbox>", objects, [image]))
        assert json.loads(text) == wanted
        assert ("EXIF" in notice) == (orientation != 1)


def test_points_and_boxes_are_scaled_by_their_own_image_and_cut_at_its_edge():
    objects = {"bbox": [[101, 10], [404, 300, 200, 150], [80, 60]], "image_id": [1, 0]}
    images = [picture(), picture((100, 50))]
    text, notice = plainly(row("<bbox> <bbox> <bbox>", json.dumps(objects), images))
    assert text == "[1000, 200] [250, 250, 505, 500] [100, 100]"
    assert "swapped" in notice


def test_json_stays_json():
    given = row('[{"bbox_2d": <bbox>, "label": "<ref-object>"}]', {**KITE, "ref": ['a "kite"']})
    sample, _ = write_objects(parsed(given), FAMILIES["qwen3_vl"].boxes, None)
    assert json.loads(sample.turns[-1].parts[0]) == [{"bbox_2d": [125, 100, 625, 750], "label": 'a "kite"'}]


def test_tags_are_filled_in_reasoning_masked_text_and_calls():
    given = row(objects={"ref": ["a", "<bbox>", "c"], "bbox": [[80, 60]]})
    given["messages"][1] |= {
        "reasoning_content": "<ref-object>",
        "content": [{"type": "text", "text": "<ref-object>", "weight": 0}, {"type": "text", "text": "<ref-object>"}],
        "tool_calls": [{"type": "function", "function": {"name": "click", "arguments": {"at": "<bbox>"}}}],
    }
    turn = write_objects(parsed(given), BoxFormat(), None)[0].turns[-1]
    assert (dict(turn.extras)["reasoning_content"], *turn.parts) == ("a", "<bbox>", "c")
    assert [type(part) for part in turn.parts] == [MaskedText, str]
    assert turn.tool_calls[0]["function"]["arguments"] == {"at": "[100, 100]"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ref": []}, "1 <ref-object> tag.*0 item"),
        ({"bbox": [[1, 2], [3, 4]]}, "1 <bbox> tag.*2 item"),
        ({"bbox": [1, 2, 3, 4]}, "Give a list of"),
        ({"bbox": [[1, float("nan")]]}, "Give a list of"),
        ({"bbox": [[0, 0, 1000, 1000]]}, "outside its image of 800 x 600"),
        ({"bbox": [[0.1, 0.2, 0.5, 0.6]]}, "norm1"),
        ({"bbox_type": "norm1"}, "outside its image"),
        ({"bbox_type": "norm1000"}, "bbox_type"),
        ({"image_id": [1]}, "image_id"),
        ({"image_id": [-1]}, "image_id"),
        ({"ref": [3]}, "objects.ref"),
        ({"category": [3]}, "objects.category"),
    ],
)
def test_objects_that_do_not_fit_are_refused(change, message):
    with pytest.raises(BadSample, match=message):
        plainly(row(objects=KITE | change))


def test_boxes_that_are_only_text_get_a_notice_where_they_count_pixels_of_a_resized_image(tiny):
    boxed, pixels = '[{"bbox_2d": [40, 30, 50, 55]}]', limited(tiny, "qwen2_5_vl", 10_000)
    assert "is resized" in pixels.encode(parsed(row(boxed, None))).notice
    assert "no `objects`" in pixels.encode(parsed(row("<bbox>", None))).notice
    for encoder, given in [
        (pixels, row("a cat", None)),
        (pixels, row(boxed, None, [picture((84, 56))])),
        (limited(tiny, "qwen2_vl", 10_000), row(boxed, None)),
    ]:
        assert "resized" not in encoder.encode(parsed(given)).notice


def test_objects_are_written_back_and_are_part_of_the_key():
    sample = parsed(row())
    assert parsed(json.loads(json.dumps(row_of(sample)))) == sample
    others = [None, KITE, KITE | {"ref": ["cat"]}, KITE | {"bbox": [[100, 60, 500, 451]]}]
    assert len({sample_key(parsed(row(objects=objects))) for objects in others}) == len(others)


def test_a_server_is_sent_names_and_no_boxes():
    prompt = prompt_of(parsed(row("<bbox>", question="where is the <ref-object>")), None)
    assert _with_names(prompt).turns[0].parts[-1] == "where is the kite"
    with pytest.raises(BadSample, match=r"objects\.bbox"):
        _with_names(prompt_of(parsed(row("<ref-object>", question="what is at <bbox>")), None))


def test_an_online_teacher_may_differ_in_a_prompts_boxes_and_not_in_a_replys(tiny):
    student, teacher = (limited(tiny, "qwen2_5_vl", pixels) for pixels in (10_000, 40_000))

    def for_the_teacher(sample):
        return encode_for_reference([Group((student.encode(sample),), (sample,))], student, teacher, truncate=False)[0]

    asked = parsed(row("<ref-object>", question="what is at <bbox>"))
    assert len(for_the_teacher(asked)) > len(student.encode(asked))
    with pytest.raises(BadSample, match="`objects` that are written otherwise"):
        for_the_teacher(parsed(row()))


def test_inspect_draws_each_box_and_point_on_its_image(encoder):
    objects = {"bbox": [[112, 56, 336, 168], [224, 112]], "image_id": [1, 2]}
    sample = parsed(row("<bbox><bbox>", objects, [picture((448, 224))] * 3))
    rows = collections.UserList([sample])
    setup = DataSetup({"train": rows}, encoder(), 4096, "token", None)
    rows.where = str
    reds = []
    for media in view_row(setup, "train", 0, [""])[0].media:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(media.thumbnails[0])))).astype(int)
        reds.append(Image.fromarray(pixels[..., 0] - pixels[..., 1] > 100).getbbox())
    assert reds[0] is None
    np.testing.assert_allclose(reds[1:], [(56, 28, 168, 84), (109, 53, 115, 59)], atol=2)


def test_label_keeps_a_prompts_objects_and_its_logits_are_for_the_boxes_as_it_wrote_them(tiny, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    data = write_rows(tmp_path / "data.jsonl", [row("<bbox>", images=["a.png"], question="<ref-object>")])
    flags = ["--teacher-model", tiny("qwen2_5_vl"), "--data-path", data, "--max-pixels", 10_000, "--top-k", 2]
    command.run([*map(str, flags), "--output", str(tmp_path / "replies"), "--generate", "--max-new-tokens", "2"])
    objects = json.loads((tmp_path / "replies/replies.jsonl").read_text())["objects"]
    assert (objects["ref"], objects["bbox"]) == (["kite"], [])

    command.run([*map(str, flags), "--output", str(tmp_path / "logits")])
    sample = parsed(row("<bbox>", question="<ref-object>"))

    def look_up(pixels):
        encoder = limited(tiny, "qwen2_5_vl", pixels)
        encoded, logits = encoder.encode(sample), StoredLogits(tmp_path / "logits", None, encoder, 1.0, 10**6)
        assert len(logits.lookup(sample, encoded.input_ids[encoded.supervised], 0)) == encoded.supervised.sum()

    look_up(10_000)
    with pytest.raises(TeacherMismatch, match="other text for its `objects`"):
        look_up(40_000)
