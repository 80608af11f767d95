"""Fills in what Megatron must be told about the model and the machine, and has it validate the result."""

import os
import signal
from typing import Any

import torch

from megamm.compat.fsdp import experts_allowed
from megamm.config import Config
from megamm.config.steps import OptimizerFlags
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.flags.megatron_args import as_args
from megamm.training.setup.layout_rules import layout_string, without_stage_flags

from megatron.core.transformer.enums import AttnBackend
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import validate_args
from megatron.training.global_vars import set_args, set_run_config

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_FIXED = {
    # Megatron builds no layer here, so none of its fused kernels applies.
    "transformer_impl": "local",
    "attention_backend": AttnBackend.auto,
    "fp8": None,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "no_persist_layer_norm": True,
    "apply_rope_fusion": False,
    "position_embedding_type": "rope",
    "untie_embeddings_and_output_weights": True,  # the stage says whether they are tied
    "dataloader_type": "external",
    "calculate_per_token_loss": True,
    # megamm checks the loss and the gradient norm once a step, not each bucket on each rank.
    "check_for_nan_in_loss_and_grad": False,
    "rerun_mode": "disabled",
    "enable_one_logger": False,
    # training/care/ does these.
    "iterations_to_skip": [],
    "log_straggler": False,
    "check_weight_hash_across_dp_replicas_interval": None,
    # Megatron's loop says when to save. The writing and the loading are megamm's.
    "load": None,
    "pretrained_checkpoint": None,
    "ckpt_step": None,
    "async_save": False,
    "save_retain_interval": None,
    # Megatron would count the steps from the first on, and a resumed run may have had another batch size.
    "train_samples": None,
    "lr_decay_samples": None,
    "lr_warmup_samples": 0,
    "lr_wsd_decay_samples": None,
    # megamm makes these updates and figures itself.
    "muon_tp_mode": "duplicated",
    "exp_avg_dtype": "fp32",
    "exp_avg_sq_dtype": "fp32",
    "decoupled_lr": None,
    "decoupled_min_lr": None,
    "log_params_norm": False,
    # megamm reads these itself, and Megatron would check them against layers that it does not build.
    "recompute_granularity": None,
    "recompute_method": None,
    "recompute_num_layers": None,
    "recompute_modules": None,
    "recompute_activations": False,
    "cpu_offloading_num_layers": 0,
    "tp_comm_overlap": False,
    "overlap_moe_expert_parallel_comm": False,
    "moe_shared_expert_overlap": False,
    "mtp_num_layers": None,
    "moe_aux_loss_coeff": 0.0,
    "moe_router_load_balancing_type": "none",  # or it would reduce and log a loss of its own, which is always 0
    "moe_grouped_gemm": False,
    "moe_z_loss_coeff": None,
    "moe_router_enable_expert_bias": False,
}


def set_connection_limit(config: Config) -> str | None:
    """Gives CUDA the hardware queues that Megatron insists on: one under TP and CP, and more under FSDP.

    CUDA reads the limit as it starts. Returns a notice if a user's script has started it already.
    """
    before = os.environ.get(_CONNECTIONS)
    if config.sharding.fsdp:
        if before == "1":
            del os.environ[_CONNECTIONS]
    elif config.parallel.tp > 1 or config.parallel.cp > 1:
        os.environ[_CONNECTIONS] = "1"
    if os.environ.get(_CONNECTIONS) == before or not torch.cuda.is_initialized():
        return None
    remedy = f"unset {_CONNECTIONS}" if config.sharding.fsdp else f"export {_CONNECTIONS}=1"
    return (
        "notice: CUDA had started before megamm could set it up for this layout, which may be slower for that. "
        f"Import pretrain_vlm before Megatron and GPU packages, or run `{remedy}` first."
    )


def configure_megatron(
    config: Config, sizes: DecoderSizes, stages: list[int], train_iters: int, eval_iters: int
) -> Any:
    """Sets Megatron's global args and run config. The two step counts may come from the data."""
    run = validated_by_megatron(config, sizes, stages, train_iters, eval_iters)
    run.model.transformer.variable_seq_lengths = True
    run.model.transformer.deallocate_pipeline_outputs = False  # a stage without layers returns its input
    # Each of these would wait for the device. All ranks skip an update alike, and have the whole norm.
    run.model.transformer.batch_p2p_sync = False
    run.train.check_optimizer_step_success = False
    run.train.skip_sync_grad_norm_across_mp = True
    set_run_config(run)
    return run


def validated_by_megatron(
    config: Config, sizes: DecoderSizes, stages: list[int], train_iters: int, eval_iters: int
) -> Any:
    """Sets Megatron's global args, and returns its run config."""
    args, last_step = as_args(without_stage_flags(config)), config.stages.end or train_iters
    scheduled_steps = last_step - config.stages.start if config.stages.own_schedules else train_iters
    tp, multiple = args.tensor_model_parallel_size, 2 * args.context_parallel_size
    heads = -(-sizes.heads // tp) * tp  # with the padding heads, as Megatron checks that TP divides them
    vars(args).update(
        args.before_taken | _FIXED,
        num_layers=sizes.layers,
        hidden_size=sizes.hidden,
        ffn_hidden_size=sizes.intermediate,
        num_attention_heads=heads,
        kv_channels=sizes.head_dim,
        padded_vocab_size=-(-sizes.vocabulary // tp) * tp,
        max_position_embeddings=args.seq_length + multiple,
        seq_length=-(-args.seq_length // multiple) * multiple,  # only checked; packs are padded as needed
        save_interval=args.save and (args.save_interval or last_step),
        use_precision_aware_optimizer=args.optimizer_cpu_offload,  # whose code path Megatron's offload takes
        optimizer="adam" if config.optimizer.has_adam else "sgd",  # Muon's groups are then taken from Adam.
        train_iters=scheduled_steps,
        eval_iters=eval_iters,
        exit_signal_handler=config.checkpoints.exit_on_signal,
        exit_signal=signal.Signals[config.checkpoints.exit_signal or "SIGTERM"],
    )
    if config.steps.batch_size_schedule:  # Megatron divides by its own seq_length, which depends on the layout.
        entries = (f"{taken * args.seq_length}:{size}" for taken, size in config.batch_sizes.sizes)
        args.step_batch_size_schedule = " ".join(entries)
        args.global_batch_size, args.eval_global_batch_size = None, config.global_batch_size
    if args.expert_model_parallel_size > 1:
        vars(args).update(num_experts=sizes.experts, moe_ffn_hidden_size=sizes.intermediate, add_bias_linear=False)
    if len(stages) > 1:
        args.pipeline_model_parallel_layout = layout_string(stages)
    if len(stages) == config.parallel.pp:  # Only the interleaved schedule overlaps its transfers.
        args.overlap_p2p_comm_warmup_flush = False
    try:
        with experts_allowed(args):
            validate_args(args)
        set_args(args)
        run = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
        run.validate()
        run.finalize()
    except (AssertionError, ValueError) as error:
        raise UserError(f"Megatron refuses these flags: {error}") from None
    if config.steps.samples:
        _schedule_in_packs(run.scheduler, config.optimizer, config.steps.samples)
    _check_schedule(run.scheduler, config)
    args.seq_length = config.data.seq_length
    args.train_iters = run.train.train_iters = last_step
    return run


def _schedule_in_packs(scheduler: Any, flags: OptimizerFlags, packs: int) -> None:
    """Megatron's scheduler counts packs, and calls them steps."""
    scheduler.wd_incr_steps = packs
    scheduler.lr_decay_steps = decay = flags.decay_samples or packs
    scheduler.lr_warmup_steps = flags.warmup_fraction * decay if flags.warmup_fraction else flags.warmup_samples
    scheduler.wsd_decay_steps = flags.wsd_decay_samples


def _check_schedule(scheduler: Any, config: Config) -> None:
    ending = "samples" if config.steps.samples else "iters"
    if scheduler.lr_warmup_steps >= scheduler.lr_decay_steps:
        in_packs = config.steps.samples or config.steps.batch_size_schedule
        unit, size = ("packs", 1) if in_packs else ("steps", config.global_batch_size)
        raise UserError(
            f"the warm-up takes {scheduler.lr_warmup_steps / size:g} {unit} of a schedule of "
            f"{scheduler.lr_decay_steps / size:.0f}. Lower --lr-warmup-{ending} or --lr-warmup-fraction."
        )
    if scheduler.lr_decay_style == "WSD" and scheduler.wsd_decay_steps is None:
        raise UserError(f"--lr-decay-style WSD needs --lr-wsd-decay-{ending}.")
