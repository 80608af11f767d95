"""The same conversation, as each tool writes it."""

import base64
import io
import json
import random

import lmdb
import numpy as np
import pytest
import torch
from PIL import Image

from megamm.data.sample import Media
from megamm.data.sources.formats.locate import Locator
from megamm.data.sources.formats.rows import parse_row
from megamm.errors import BadSample
from tests.support import oracle
from tests.support.conversations import chat, noise_image
from tests.support.labels import dialogue, trl_template

Q, A, SYSTEM = "what is near", "a red cat", "the small house"
TEXT, IMAGE = {"type": "text", "text": Q}, {"type": "image"}


def sharegpt(*values, **fields):
    return {"conversations": [{"from": who, "value": value} for who, value in values], **fields}


def one_exchange(path):
    png = path.read_bytes()
    encoded = base64.b64encode(png).decode()
    url = f"data:image/png;base64,{encoded}"
    return {
        "LLaVA": sharegpt(("human", f"<image>\n{Q}"), ("gpt", A), image="a.png", id=7),
        "LLaVA, a list": sharegpt(("human", f"<image>\r\n{Q}"), ("gpt", A), image=["a.png"], video=None),
        "no tag": sharegpt(("Human", Q), ("GPT ", A), images="a.png", video=float("nan")),
        "messages with tags": dialogue(f"<image>{Q}", A, images=["a.png"], videos=[], audios=None, tools=""),
        "parts keyed value": dialogue([{"type": "image_url", "value": "a.png"}, {"type": "text", "value": Q}], A),
        "Alpaca": {"instruction": f"<image>{Q}", "input": "", "output": A, "images": ["a.png"], "history": []},
        "ms-swift": {"query": f"<image>{Q}", "response": A, "image": url},
        "bare base64": {"query": Q, "response": A, "images": [encoded]},
        "TRL": dialogue([IMAGE, TEXT], [{"type": "text", "text": A}], images=[Image.open(io.BytesIO(png))]),
        "TRL from a table": dialogue([{**IMAGE, "text": None}, {**TEXT, "image": None}], A, images=[{"bytes": png}]),
        "TRL prompt": {
            "prompt": [{"role": "user", "content": [IMAGE, TEXT]}],
            "completion": [{"role": "assistant", "content": A}],
            "image": "a.png",
        },
        "Qwen": dialogue([{"type": "image", "image": f"file://{path}"}, TEXT], A),
        "Qwen, untyped": dialogue([{"image": ".\\a.png"}, {"text": Q}], A),
        "OpenAI": dialogue([{"type": "image_url", "image_url": {"url": url}}, TEXT], A),
        "VeOmni": {
            "messages": [
                {"role": "user", "content": f"<image>{Q}", "loss_mask": 0},
                {"role": "assistant", "content": A, "loss_mask": 1},
            ],
            "images": ["a.png"],
        },
        "EasyDistill": dialogue([{"type": "image", "image": "a.png"}, {"type": "text", "text": f"<image>{Q}"}], A)[
            "messages"
        ],
        "HunyuanOCR": {"image": "a.png", "question": Q, "answer": A, "system": "", "num_tokens": 30},
        "HunyuanOCR, LMDB": {"image_id": 12, "question": Q, "answer": A},
        "The Cauldron": {"images": [{"bytes": png, "path": None}], "texts": [{"user": Q, "assistant": A}]},
        "messages as a string": {"messages": json.dumps(dialogue(Q, A)["messages"]), "image": "a.png"},
    }


def write_lmdb(folder, items):
    with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
        for key, content in items.items():
            transaction.put(key, content)


def test_every_format_gives_the_processors_tokens_labels_and_pixels(tmp_path, encoder):
    path, ours = noise_image(tmp_path / "a.png", (70, 50)), encoder()
    write_lmdb(tmp_path, {b"00000012": path.read_bytes()})
    wanted = oracle.encode(ours.processor, chat(Q, A, path)["messages"])
    for name, row in one_exchange(path).items():
        sample = ours.encode(parse_row(row, Locator(tmp_path)))
        assert torch.equal(sample.input_ids, wanted["input_ids"][0]), name
        assert torch.equal(sample.supervised, wanted["labels"][0] != -100), name
        assert torch.equal(ours.media.tower_inputs(sample.media[0].media)["pixel_values"], wanted["pixel_values"]), name


def parsed(row):
    return parse_row(row, Locator())


@pytest.mark.parametrize(
    "row",
    [
        sharegpt(("human", "a"), ("gpt", "b"), ("human", "c\nd"), ("gpt", "4"), system=SYSTEM),
        sharegpt(("system", SYSTEM), ("human", "a"), ("gpt", "b"), ("human", "c\nd"), ("gpt", "4"), system="other"),
        {"instruction": "c", "input": "d", "output": "4", "history": [["a", "b"]], "system": SYSTEM},
        {"query": "c\nd", "response": 4, "history": '[["a", "b"]]', "system": SYSTEM},
        {"texts": [{"user": "a", "assistant": "b"}, {"user": "c\nd", "assistant": "4"}], "System": SYSTEM},
    ],
)
def test_system_prompts_and_history_become_messages(row):
    turns = [(turn.role, *turn.parts) for turn in parsed(row).turns]
    assert turns == [("system", SYSTEM), ("user", "a"), ("assistant", "b"), ("user", "c\nd"), ("assistant", "4")]


def test_tool_calls_are_the_same_in_every_spelling():
    tool, calls = {"name": "add", "parameters": {}}, [{"name": "add", "arguments": {"x": x}} for x in (1, 2)]
    nested = [{"type": "function", "function": {**call, "arguments": json.dumps(call["arguments"])}} for call in calls]
    openai = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": None, "tool_calls": nested},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "b"},
    ]
    swift = [openai[0], *({"role": "tool_call", "content": json.dumps(call)} for call in calls)]
    swift += [{"role": "tool_response", "content": "3"}, openai[3]]
    factory = [("human", "a"), ("function_call", json.dumps(calls)), ("observation", "3"), ("gpt", "b")]
    sample = parsed({"messages": openai, "tools": [{"type": "function", "function": tool}]})
    assert [call["function"] for call in sample.turns[1].tool_calls] == calls
    assert parsed({"messages": swift, "tools": [json.dumps(tool)]}) == sample
    assert parsed(sharegpt(*factory, tools=json.dumps([tool]))) == sample


def shown(row):
    return [str(part) for part in parsed(row).turns[0].parts]


def test_media_goes_where_its_tags_are_or_else_first():
    assert shown(dialogue("x<image>y\n<image>", "a", images=["1", "2"])) == ["x", "image 1", "y", "image 2"]
    assert shown(dialogue("x", "a", images=["1", "2"], video="3")) == ["image 1", "image 2", "video 3", "x"]
    assert shown(dialogue("<audio>x<video>", "a", audios=["1"], videos=["2"])) == ["audio 1", "x", "video 2"]
    assert shown(dialogue("x\n<image>", "a", video="1.mp4")) == ["x", "video 1.mp4"]


def test_a_list_of_images_under_video_is_its_frames():
    for fields in ({"video": ["1.jpg", "2.jpg"]}, {"videos": [["1.jpg", "2.jpg"]]}):
        (video,) = parsed(dialogue("x", "a", **fields, fps=4)).media
        assert (list(map(str, video.source)), video.fps) == (["image 1.jpg", "image 2.jpg"], 4)
    assert len(parsed(dialogue("x", "a", video=["1.mp4", "2.mp4"])).media) == 2


def test_inline_audio_and_class_labels_are_kept():
    sound = {"type": "input_audio", "input_audio": {"data": base64.b64encode(b"RIFF").decode(), "format": "wav"}}
    assert parsed(dialogue([sound], "a")).media == [Media("audio", b"RIFF")]
    assert parsed({"text": "a", "label": 3}).label == 3


def test_an_id_is_looked_up_in_the_lmdb_of_its_source(tmp_path, encoder):
    write_lmdb(tmp_path / "scans", {b"00000001": noise_image(tmp_path / "a.png", (56, 112)).read_bytes()})
    row, locator = (
        {"image": "a name", "image_id": 1, "source": "scans", "question": Q, "answer": A},
        Locator(lmdb=tmp_path),
    )
    assert len(encoder().encode(parse_row(row, locator)).media[0].tokens) == 8
    with pytest.raises(BadSample, match=r"00000002 of .*scans does not exist"):
        encoder().encode(parse_row({**row, "image_id": 2}, locator))
    with pytest.raises(BadSample, match="--lmdb-path"):
        encoder().encode(parse_row({**row, "source": "other"}, locator))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (dialogue("<image>", "a", images=["1", "2"]), r"1 <image> tag\(s\) and 2 image"),
        (dialogue("<image>", "a"), r"1 <image> tag\(s\) and 0 image"),
        (dialogue("<video>\nwhat", "a", clip="1.mp4"), r"1 <video> tag\(s\) and 0 video"),
        (dialogue([IMAGE, "<image><image>"], "a", image="1"), r"2 <image> tag\(s\) and 1 image part"),
        (dialogue("a", "b", image="https://example.com/a.png"), "--fetch-urls"),
        (dialogue("a", "b", image=3), "given as int"),
        (dialogue("a", None), "content is None"),
        (dialogue([{"type": "video", "video": "a", "video_start": 3, "video_end": 2}], "b"), "video_end"),
        (dialogue([{"type": "table"}], "b"), "neither text nor media"),
        (dialogue("a", "b", label=False), "a reply to avoid"),
        (sharegpt(("narrator", "a")), "role 'narrator'"),
        (sharegpt(("human", "a"), ("function_call", "add(1)")), "a tool call as text that is not valid JSON"),
        ({"messages": [{"role": "assistant", "content": "a", "loss": 0.5}]}, "Give 0 or 1"),
        ({"messages": [{"role": "user", "content": "a", "loss_mask": 1}]}, "only replies are trained"),
        ({"texts": ["a"], "images": [None, "1"]}, "1 `texts` and 2 `images`"),
        ({"left": "a", "right": "b"}, "It has: left, right"),
        (dialogue("a", "b", "c", chosen="d", rejected="e"), "preference pair"),
        (dialogue(*["a"] * 1002), "more than 1000 messages"),
        (dialogue("a", "b", image=np.zeros((4, 4, 3))), "given as ndarray"),
        ("a cat", "is a str"),
    ],
)
def test_an_unclear_row_is_refused_with_its_cause(row, message):
    with pytest.raises(BadSample, match=message):
        parsed(row)


ODD = [None, True, 0, 2.5, "", "<image>", "\0", "\ud83d", "data:,", [], [None], [[]], ["a", 1], {}, {"a": 1}, [{}]]


def damaged(value, chance):
    if not isinstance(value, dict | list) or not value or chance.random() < 0.2:
        return chance.choice(ODD)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = damaged(value[key], chance)
    return value


def test_a_row_with_any_odd_value_is_encoded_or_is_a_bad_sample(tmp_path, encoder):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    rows = [
        *one_exchange(noise_image(tmp_path / "a.png", (30, 30))).values(),
        {"messages": [{"role": "user", "content": "a"}, call], "tools": [{"name": "f"}], "system": "b"},
        {"texts": ["a", None], "images": [None, "a.png"]},
        {"caption": "a", "video": ["a.png", "a.png"], "fps": 1},
        {"query": "a", "response": "b", "history": [["c", "d"]], "video": "a.png"},
    ]
    ours, chance, refused = encoder(template=trl_template("qwen3_5_think")), random.Random(0), 0
    for row in rows * 60:
        try:
            ours.encode(parse_row(damaged(row, chance), Locator(tmp_path)))
        except BadSample:
            refused += 1
    assert 0 < refused < 60 * len(rows)
