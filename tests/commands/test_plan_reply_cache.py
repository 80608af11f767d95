"""`megamm plan` counts the cache that `--eval-generate` really makes."""

import json
import re

import pretrain_vlm
from megamm.models.layers.cache import Cache
from tests.support.conversations import write_conversations
from tests.support.launch import command, train
from tests.support.layouts import tp


def main_telling_the_cache(*args, **hooks):
    release = Cache.release

    def tell(cache, slot):
        print("cache:", sum(tensor.nbytes for tensor in cache._tensors), flush=True)
        release(cache, slot)

    Cache.release = tell
    pretrain_vlm.main(*args, **hooks)


def test_the_cache_is_that_of_real_ranks_and_a_large_one_is_in_the_total(tmp_path, tiny):
    rows = write_conversations(tmp_path / "rows.jsonl", (0, 0, 0, 0))
    flags = "--hf-model", tiny("qwen3_5"), "--train-data-path", rows, "--valid-data-path", rows, tp(2)
    flags += ("--seq-length 140 --global-batch-size 1 --bf16 --eval-generate cer --eval-max-new-tokens 2",)
    run = train(tmp_path, *flags, "--skip-train --eval-generate-rows 4", main=main_telling_the_cache, ranks=2)
    real = max(map(int, re.findall(r"cache: (\d+)", "".join(run.succeeded().outputs))))

    cluster = "--gpus 2 --gpu-memory 80 --json --top 1"
    (output,) = command(tmp_path, "plan", *flags, cluster, "--eval-generate-rows 4000").succeeded().outputs
    planned = json.loads(output[output.index("{") :])["given"]["memory_bytes"]
    assert planned["cache"] == 1000 * real
    assert planned["total"] > sum(planned[part] for part in ("weights", "gradients", "optimizer", "cache"))
    assert planned["cache"] > planned["decoder"] + planned["loss"] + planned["temporary"], "or it would not matter"
