"""Data sets by their name, against what `datasets` loads from the same server."""

import functools
import json
import os
import subprocess
import sys

import pytest

import pretrain_vlm
from megamm import UserError
from megamm.data.sources import hub_sets
from megamm.data.sources.shards import has_split
from tests.support.conversations import chat
from tests.support.hub import Hub, use_hub
from tests.support.launch import train
from tests.support.reading import open_data, texts
from tests.support.stores import forget_clients

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: validation, path: en/held.jsonl}
  - {split: hard, path: "en/*/*.jsonl"}
- config_name: de
  data_dir: de
---
"""
CARDED = [f"en/train-{n}" for n in range(5)] + ["en/held", "en/a/x", "en/b/x", "de/train", "de/test"]
LOAD = """
import datasets, json, sys
datasets.config.USE_PARQUET_EXPORT = False  # It would ask the dataset viewer's host.
asked = json.loads(sys.argv[1])
print(json.dumps([list(datasets.load_dataset(x[0], x[1], split=x[2], revision=x[3])["text"]) for x in asked]))
"""


def files(stems, mark=""):
    return {f"{stem}.jsonl": "".join(f'{{"text": "{stem} {n}{mark}"}}\n' for n in range(2)) for stem in stems}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    use_hub(server.url, monkeypatch.setattr)
    monkeypatch.chdir(tmp_path)
    forget_clients()
    hub_sets.keep_commits({})
    server.push("org/carded", {"README.md": CARD, **files(CARDED)})
    server.push("org/carded", {"README.md": CARD, **files(CARDED, " of v2")}, "v2")
    server.push("org/plain", files(["data/train-00000-of-00001", "data/validation-00000-of-00001"]))
    server.push("org/bare", files(["a", "b"]))
    yield server
    server.stop()
    forget_clients()


def test_a_name_gives_the_rows_that_datasets_loads(hub, tmp_path):
    cases = {
        ("org/carded", "train"): ("org/carded", None, "train", None),
        ("org/carded", "valid"): ("org/carded", None, "validation", None),
        ("org/carded::hard", "train"): ("org/carded", None, "hard", None),
        ("org/carded@v2:de", "train"): ("org/carded", "de", "train", "v2"),
        ("org/carded:de:test", "valid"): ("org/carded", "de", "test", None),
        ("org/plain:default:validation", "train"): ("org/plain", "default", "validation", None),
        ("org/bare", "train"): ("org/bare", None, "train", None),
        ("hf://datasets/org/carded@v2/en/train-*", "train"): ("org/carded", "en", "train", "v2"),
        ("hf://datasets/org/plain", "valid"): ("org/plain", None, "validation", None),
    }
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "USE_TORCH": "0"}
    command = [sys.executable, "-c", LOAD, json.dumps(list(cases.values()))]
    loaded = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert loaded.returncode == 0, loaded.stderr
    assert [texts(open_data(name, split=split)) for name, split in cases] == json.loads(loaded.stdout)
    assert [has_split(name, "valid") for name in ("org/carded", "org/carded:de", "org/bare")] == [True, False, False]


def test_rows_cost_the_hub_no_request_each(hub, tmp_path):
    hub.push("org/long", {"train.jsonl": "".join(f'{{"text": "{n:09000}"}}\n' for n in range(20))})
    dataset = open_data("org/long", cache=tmp_path / "cache")
    hub.gated.add("org/long")
    assert texts(dataset) == [f"{n:09000}" for n in range(20)]


def test_each_mistake_in_a_name_is_named(hub, tmp_path):
    hub.gated.add("org/plain")
    for name, message in {
        "org/other": "no data file at org/other, and the Hub has no data set",
        "org/carded@v3": "org/carded has no revision v3",
        "org/carded:fr": "has no subset fr. It has: en, de",
        "org/carded::easy": "has no easy split. It has train .*hard",
        "org/bare::test": "org/bare has no test split",
        "org/plain": "access is refused.*HF_TOKEN",
    }.items():
        with pytest.raises(UserError, match=message):
            open_data(name)
    (tmp_path / "org").mkdir()
    with pytest.raises(UserError, match=r"no data file at org/bare\. Give"):
        open_data("org/bare")


def main_with_hub(url, *args, **kwargs):
    use_hub(url)
    pretrain_vlm.main(*args, **kwargs)


def test_a_resumed_run_stays_at_its_commit(hub, tmp_path, tiny):
    commit = hub.push(
        "org/chats", {"train.jsonl": "".join(json.dumps(chat("a", "b " * n)) + "\n" for n in range(1, 9))}
    )
    flags = ("--hf-model", tiny("smolvlm"), "--data-path org/chats --seq-length 64 --no-packing --no-shuffle")
    flags += ("--train-iters 2 --lr 1e-3 --num-workers 0 --save", tmp_path / "saved", "--load", tmp_path / "saved")
    main = functools.partial(main_with_hub, hub.url)
    (first,) = train(tmp_path, *flags, "--exit-interval 1", main=main).succeeded().steps
    hub.push("org/chats", {"train.jsonl": json.dumps(chat("c", "d"))})
    (second,) = train(tmp_path, *flags, main=main).succeeded().steps
    assert second["tokens"] > first["tokens"]
    manifest = json.loads((tmp_path / "saved/iter_0000002/megamm.json").read_bytes())
    assert manifest["data_commits"] == {"org/chats@main": commit}
