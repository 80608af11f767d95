"""Command lines of the kinds that Megatron's users have start after one round of edits to the flags that are named."""

import itertools
import re
import shlex

import pytest

from tests.support.conversations import chat, write_rows
from tests.support.launch import train, words

DECODER = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 61 --normalization RMSNorm --swiglu
    --position-embedding-type rope --rotary-base 10000 --attention-dropout 0.0 --disable-bias-linear --use-mcore-models
    --group-query-attention --lr 1e-4 --min-lr 1e-5 --lr-decay-style cosine --seq-length 160 --eval-iters 1
    --eval-interval 100 --save-interval 100 --log-interval 1
"""
# The model, the ranks, the flags, and those among them that must change. No other may be named.
SCRIPTS = {
    "fp16-pipeline": (
        ("llama", 1),
        """--data-path {data} --split 8,2 --train-iters 500 --lr-warmup-fraction .01 --fp16 --init-method-std 0.006
        --global-batch-size 4 --step-batch-size-schedule '0:2 1K:4' --tensor-model-parallel-size 8 --DDP-impl local
        --pipeline-model-parallel-size 16 --num-layers-per-virtual-pipeline-stage 2 --distributed-backend nccl
        --attention-backend flash --profile --profile-step-start 600 --profile-step-end 601""",
        """--fp16 --init-method-std --step-batch-size-schedule --tensor-model-parallel-size --DDP-impl
        --pipeline-model-parallel-size --num-layers-per-virtual-pipeline-stage --distributed-backend
        --attention-backend --profile-step-start""",
    ),
    "fp8-by-samples": (
        ("llama", 1),
        """--mock-data --split "'99,1,0'" --train-samples 1000 --lr-decay-samples 900 --lr-warmup-samples 10 --bf16
        --fp8-amax-history-len 1024 --fp8-amax-compute-algo max --fp8-param-gather
        --attention-backend fused --apply-layernorm-1p --cross-entropy-loss-fusion --grad-reduce-in-bf16
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --sequence-parallel --tp-comm-overlap
        --no-create-attention-mask-in-dataloader --no-mmap-bin-files --log-throughput --auto-detect-ckpt-format
        --decoupled-lr 5e-4 --decoupled-min-lr 4e-5 --use-precision-aware-optimizer
        --deterministic-mode --save-retain-interval 200 --exit-signal SIGUSR1""",
        "--fp8-amax-history-len --fp8-amax-compute-algo --fp8-param-gather --attention-backend --apply-layernorm-1p",
    ),
    "experts": (
        ("qwen3_moe", 2),
        """--data-path {data} --split 999,1 --train-iters 500 --lr-warmup-iters 500 --bf16 --num-experts 4
        --moe-router-topk 2 --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2 --moe-z-loss-coeff 1e-3
        --moe-router-dtype fp32 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --no-position-embedding
        --no-masked-softmax-fusion --untie-embeddings-and-output-weights --pipeline-model-parallel-size 4
        --expert-model-parallel-size 8 --use-distributed-optimizer --no-load-optim --no-load-rng
        --num-distributed-optimizer-instances 2""",
        "--split --eval-interval --lr-warmup-iters --pipeline-model-parallel-size --expert-model-parallel-size",
    ),
    "multimodal": (
        ("llava_mistral", 1),
        """--data-path {data} --split 100,0,0 --train-iters 500 --transformer-impl transformer_engine --use-te
        --log-params-norm --use-flash-attn --attention-softmax-in-fp32 --use-checkpoint-args --hidden-dropout 0.1
        --eod-mask-loss --reset-position-ids --dataloader-type external --decoder-seq-length 2048 --freeze-ViT
        --patch-dim 7 --img-h 28
        --language-model-type=mistral_7b --log-num-zeros-in-grad --ckpt-format torch --tensor-model-parallel-size 4""",
        """--transformer-impl --use-te --use-checkpoint-args --hidden-dropout --decoder-seq-length --freeze-ViT
        --language-model-type --log-num-zeros-in-grad --ckpt-format --tensor-model-parallel-size --eval-interval""",
    ),
}


def flags_to_change(output):
    """Each item is about its first flag, and one about a product of sizes about all of them that are above 1."""
    flags = set()
    for item in re.findall(r"^- (?:Then, without [^:]*: )?(.*)", output, re.MULTILINE):
        sizes = re.findall(r"(--[\w-]+) (\d+) [x=]", item)
        flags |= {flag for flag, size in sizes if size != "1"} or {re.search(r"--[\w-]+", item)[0]}
    return flags


def without(given, flags):
    starts = [place for place, word in enumerate(given) if word.startswith("--")]
    groups = (given[start:end] for start, end in itertools.pairwise([*starts, len(given)]))
    return [word for group in groups if group[0].partition("=")[0] not in flags for word in group]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_starts_once_the_flags_that_are_named_are_removed(tmp_path, tiny, data, name):
    (model, ranks), flags, to_change = SCRIPTS[name]
    folders = "--save", tmp_path / "saved", "--load", tmp_path / "saved", "--tensorboard-dir", tmp_path / "board"
    rows = data if "llava" in model else write_rows(tmp_path / "rows.jsonl", [chat("what", "a cat")] * 10)
    given = words("--hf-model", tiny(model), DECODER, flags.format(data=rows), *folders, "--num-workers 0")

    for output in train(tmp_path, *map(shlex.quote, given), ranks=ranks).refused().outputs:
        assert flags_to_change(output) == set(to_change.split()), output
    edited = without(given, to_change.split())
    run = train(tmp_path, *map(shlex.quote, edited), "--exit-interval 1", ranks=ranks).succeeded()
    assert [line["iteration"] for line in run.steps] == [1]
    (notice,) = re.findall("taken, as megamm does so anyway: (.*); and as .* agrees: (.*)", run.outputs[0])
    assert "--use-mcore-models" in notice[0] and "--hidden-size" in notice[1]
