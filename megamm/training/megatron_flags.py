"""The Megatron flags that megamm honours. Any other is refused by name, because it would do nothing."""

from megamm.training import speed_flags

_GROUPS = {
    "data": """
        --train-data-path --valid-data-path --test-data-path --data-path --split --seq-length --num-workers
        --chat-template --trust-remote-code --data-cache-path
    """,
    "steps": """
        --micro-batch-size --global-batch-size --train-iters --seed --bf16 --eval-interval --eval-iters
        --start-eval-at-iter --manual-gc --manual-gc-interval --empty-unused-memory-level
    """,
    "optimizer": """
        --optimizer --lr --min-lr --lr-decay-style --lr-decay-iters --lr-warmup-iters --lr-warmup-fraction
        --lr-warmup-init --lr-wsd-decay-style --lr-wsd-decay-iters --weight-decay --start-weight-decay
        --end-weight-decay --weight-decay-incr-style --clip-grad --adam-beta1 --adam-beta2 --adam-eps
        --sgd-momentum
    """,
    "recomputation": """
        --recompute-granularity --recompute-method --recompute-num-layers --recompute-modules
        --recompute-activations
    """,
    "data parallelism": """
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size
        --accumulate-allreduce-grads-in-fp32 --grad-reduce-in-bf16 --use-torch-fsdp2
        --torch-fsdp2-no-reshard-after-forward --num-distributed-optimizer-instances
        --distributed-timeout-minutes --distributed-backend --calculate-per-token-loss
    """,
    "model parallelism": """
        --tensor-model-parallel-size --sequence-parallel --context-parallel-size --cp-comm-type
        --pipeline-model-parallel-size --num-layers-per-virtual-pipeline-stage
        --num-virtual-stages-per-pipeline-rank --decoder-first-pipeline-num-layers
        --decoder-last-pipeline-num-layers --pipeline-model-parallel-layout
        --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split
    """,
    "experts": """
        --expert-model-parallel-size --expert-tensor-parallel-size --moe-aux-loss-coeff --moe-token-dispatcher-type
        --moe-grouped-gemm
    """,
    "multi-token prediction": "--mtp-num-layers --mtp-loss-scaling-factor",
    "checkpoints": """
        --save --save-interval --load --pretrained-checkpoint --ckpt-step --finetune --no-load-optim --no-load-rng
        --no-save-optim --no-save-rng --async-save --exit-signal-handler --exit-interval --exit-duration-in-mins
        --ckpt-format --dist-ckpt-optim-fully-reshardable --override-opt-param-scheduler
    """,
    "speed": speed_flags.MEGATRON_FLAGS,
    "logging": "--log-interval --tensorboard-dir --tensorboard-log-interval",
}
HONOURED = {flag: group for group, flags in _GROUPS.items() for flag in flags.split()}

# Where megamm's default is not Megatron's. None: worked out from the model, the data or the machine.
DEFAULTS = {
    "micro_batch_size": 1,
    "log_interval": 1,
    "eval_iters": None,
    "cp_comm_type": ["all_gather"],
    "distributed_backend": None,
    "expert_tensor_parallel_size": 1,
    "moe_aux_loss_coeff": None,
    "moe_token_dispatcher_type": "alltoall",
    **speed_flags.MEGATRON_DEFAULTS,
}

_FROM_CONFIG = "The model's config.json sets this."
_FROM_PROCESSOR = "The tokenizer comes from --hf-model."
INSTEAD = {
    "--fp16": "Use --bf16.",
    "--train-samples": "Use --train-iters or --train-epochs.",
    "--freeze-all-layers": "Use --freeze.",
    "--decoupled-lr": "Use --component-lr.",
    "--use-megatron-fsdp": "Use --use-torch-fsdp2.",
    "--save-retain-interval": "Use --keep-last-checkpoints.",
    "--yaml-cfg": "Use --config.",
    "--full-validation": "The whole validation set is the default.",
    "--tokenizer-type": _FROM_PROCESSOR,
    "--tokenizer-model": _FROM_PROCESSOR,
    "--num-layers": _FROM_CONFIG,
    "--num-experts": _FROM_CONFIG,
    "--moe-router-topk": _FROM_CONFIG,
    "--moe-ffn-hidden-size": _FROM_CONFIG,
    "--hidden-size": _FROM_CONFIG,
    "--ffn-hidden-size": _FROM_CONFIG,
    "--num-attention-heads": _FROM_CONFIG,
    "--max-position-embeddings": _FROM_CONFIG,
    "--attention-dropout": _FROM_CONFIG,
    "--hidden-dropout": _FROM_CONFIG,
}
