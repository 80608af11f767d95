"""Bad input ends every rank with a message that names it and the remedy."""

import json
import multiprocessing
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from megamm import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags, idle_flags
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import train, words

from megatron.training.callbacks import Callback

BASE = "--seq-length 140 --train-iters 4 --lr 1e-3"
IN_ORDER = "--no-shuffle --no-packing --global-batch-size 2"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp16", "--fp16 is a Megatron flag that megamm does not honour. Use --bf16"),
        ("--mamba-num-heads=2", "--mamba-num-heads is a Megatron flag .* config.json"),
        ("--train-epochs 2", "one of --train-iters and --train-epochs"),
        ("--seq-length 0", "--seq-length is 0"),
        ("--lr nan", "--lr is nan"),
        ("--optimizer lion", "Use adam, muon or sgd"),
        ("--exp-avg-dtype bf16", "needs --use-precision-aware-optimizer"),
        ("--use-precision-aware-optimizer --exp-avg-sq-dtype fp8", "Use fp32 or bf16"),
        ("--decoupled-lr 1e-6 --min-lr 1e-5", "lower --decoupled-min-lr"),
        ("--muon-nesterov", "--muon-nesterov needs --optimizer muon"),
        ("--optimizer muon --muon-tp-mode blockwise", "depend on the layout"),
        ("--optimizer muon --muon-coefficient-type cubic", "Use one of simple, quintic"),
        ("--optimizer muon --muon-no-split-qkv", "Hugging Face's matrices whole"),
        ("--optimizer muon --use-distributed-optimizer --optimizer-cpu-offload", "updates on the device"),
        ("--optimizer sgd --adam-eps 1e-5", "--adam-eps needs --optimizer adam"),
        ("--cp-comm-type a2a+p2p", "Use p2p, a2a or all_gather"),
        ("--recompute-num-layers 2", "needs --recompute-granularity full"),
        ("--recompute-granularity selective --recompute-modules moe", "moe is not supported"),
        ("--component-lr tower=1e-5", "tower=1e-5 is not PART=RATE"),
        ("--processor-kwargs {do_resize:false}", "is not a JSON object"),
        ("--use-torch-fsdp2 --use-distributed-optimizer", "does not apply under --use-torch-fsdp2"),
        ("--lr-warmup-init 1", "--lr-warmup-init 1.0 is above --lr"),
        ("--start-weight-decay 0 --end-weight-decay 0.1", "needs --weight-decay-incr-style"),
        ("--weight-decay-incr-style linear --start-weight-decay 1 --end-weight-decay 0", "no smaller"),
        ("--adam-beta2 1", "below 1"),
        ("--overlap-grad-reduce --ddp-num-buckets 2 --ddp-bucket-size 9", "cannot be combined"),
        ("--persistent-save-interval 2", "--save-interval needs --save"),
        ("--wandb-entity team", "needs --wandb-project"),
        ("--use-pytorch-profiler", "needs --profile"),
        ("--profile --profile-step-start 12", "the end above it"),
        ("--split 9,1", "--split needs --data-path"),
        ("--expert-tensor-parallel-size 2", "experts stay whole"),
        ("--moe-token-dispatcher-type allgather", "Use alltoall"),
        ("--mtp-loss-scaling-factor 0.3", "needs --mtp-num-layers"),
        ("--num-labels 3", "needs --task classification"),
        ("--task classification --num-labels 1", "two classes or more"),
        ("--task classification --num-labels 2 --teacher-model t", "does not apply to --task classification"),
        ("--kd-ratio 0.5", "needs --teacher-model or --teacher-logits"),
        ("--teacher-model t --kd-ratio 2", "--kd-ratio is 2.0"),
        ("--lora-rank 4 --merge-lora", "needs --export-hf"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        check_flags(parse_flags(words("--hf-model m", BASE, flags)))


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--train-data-path nowhere.jsonl", ["--train-data-path", "nowhere.jsonl"]),
        ("--hf-model /nowhere/model", ["/nowhere/model is neither a folder"]),
        ("--fp16", ["--fp16", "--bf16"]),
        ("--freeze audio", ["--freeze audio", "vision, projector, language"]),
        ("--freeze vision projector language", ["nothing to train"]),
        ("--no-weight-decay lora mlp Nothing", ["lora Nothing matches no parameter"]),
        ("--processor-kwargs '{\"do_image_spliting\": false}'", ["Did you mean 'do_image_splitting'"]),
        ("--processor-kwargs '{\"image_seq_len\": 3}' --no-shuffle", ["placeholder", "--processor-kwargs"]),
        ("--lr-warmup-iters 4", ["Lower --lr-warmup-iters"]),
        ("--eval-interval 2", ["needs validation data"]),
        ("--metrics-file /dev/null/metrics.jsonl", ["--metrics-file", "cannot be written"]),
        ("--global-batch-size 3", ["--global-batch-size 3", "Use 4"]),
        ("--lr 1e30 --clip-grad 0", ["gradient norm", "Lower --lr"]),
    ],
)
def test_a_bad_run_ends_both_ranks(tmp_path, tiny, data, flags, phrases):
    train(tmp_path, "--hf-model", tiny("idefics3"), "--train-data-path", data, BASE, flags, ranks=2).refused(*phrases)


@pytest.mark.parametrize(
    ("row", "phrases"),
    [
        ('{"messages": [{"role": "user", ', ["not valid JSON"]),
        (chat("what", "a cat", "absent.png"), ["absent.png does not exist", "--media-root"]),
        (chat("what", "a cat " * 100), ["more than --seq-length 140"]),
    ],
)
def test_a_bad_row_is_named_on_every_rank(tmp_path, tiny, row, phrases):
    data = write_rows(tmp_path / "rows.jsonl", [chat("what", "a cat")] * 3)
    data.write_text(data.read_text() + (row if isinstance(row, str) else json.dumps(row)))
    run = train(tmp_path, "--hf-model", tiny("llava"), "--train-data-path", data, BASE, ranks=2)
    run.refused("rows.jsonl, line 4", *phrases)


@pytest.mark.parametrize("layout", ["", "--pipeline-model-parallel-size 2", "--tensor-model-parallel-size 2"])
def test_an_image_that_fails_to_decode_on_one_rank_ends_all_at_its_step(tmp_path, tiny, layout):
    image = noise_image(tmp_path / "half.jpg", (90, 90))
    image.write_bytes(image.read_bytes()[:2000])
    data = write_rows(tmp_path / "rows.jsonl", [*[chat("what", "a cat")] * 5, chat("what", "a dog", image)])
    run = train(tmp_path, "--hf-model", tiny("llava"), "--train-data-path", data, BASE, IN_ORDER, layout, ranks=2)
    assert len(run.refused("rows.jsonl, line 6", "half.jpg").steps) == 2


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "phrases"),
    [
        (lambda f: change_config(f, lambda c: c.update(model_type="bert")), ["'bert' is not supported", "qwen2_5_vl"]),
        (lambda f: change_config(f, lambda c: c["text_config"].update(intermediate_size=8)), ["has shape"]),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), ["pickled weights are never read"]),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut off"), ["model.safetensors cannot be read"]),
        (lambda f: (f / "chat_template.jinja").unlink(), ["--chat-template"]),
        (drop_a_tensor, ["lm_head.weight", "--allow-missing-tensors"]),
    ],
)
def test_an_unusable_model_is_named(tmp_path, tiny, data, damage, phrases):
    model = shutil.copytree(tiny("idefics3"), tmp_path / "model")
    damage(model)
    train(tmp_path, "--hf-model", model, "--train-data-path", data, BASE).refused(model, *phrases)


class FailsOnRankOne(Callback):
    """Rank 0 then waits for ever, as it would in an NCCL collective whose peer is on another node."""

    def on_train_step_start(self, context):
        if torch.distributed.get_rank() == 1:
            raise RuntimeError("a fault of one rank")
        threading.Event().wait()


def test_an_unexpected_error_ends_a_rank_that_would_wait_for_ever(tmp_path, tiny, data):
    inputs = ("--hf-model", tiny("llava"), "--train-data-path", data)
    run = train(tmp_path, *inputs, BASE, ranks=2, callbacks=[FailsOnRankOne()])
    assert run.codes == [1, 1]
    assert "rank 1 failed: RuntimeError: a fault of one rank" in run.outputs[0]
    assert "Traceback" in run.outputs[1]


class KillsAWorker(Callback):
    def on_train_step_end(self, context):
        if context.train_state.iteration == 0:
            multiprocessing.active_children()[0].kill()


def test_a_dead_data_worker_ends_the_run_after_a_save(tmp_path, tiny, data):
    inputs = ("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-iters 200")
    run = train(tmp_path, *inputs, "--save", tmp_path / "saved", callbacks=[KillsAWorker()], timeout=90)
    run.refused("data worker was killed", f"saved up to step {len(run.steps)}.")


def test_flags_that_earlier_scripts_may_hold_get_a_notice_where_they_do_nothing():
    idle = "--lr-warmup-init 1e-4 --start-eval-at-iter 2 --eval-iters 3 --accumulate-allreduce-grads-in-fp32"
    check_flags(args := parse_flags(words(BASE, idle, "--sequence-parallel --bf16 --grad-reduce-in-bf16")))
    noticed = [notice.split()[0] for notice in idle_flags(args, has_held_out=False)]
    assert sorted(noticed) == sorted([*idle.split()[::2], "--sequence-parallel"])
