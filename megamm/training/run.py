"""Prepares everything that `pretrain()` is handed, cheapest checks first, and finishes up after it."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from megamm.checkpoint.description import amending
from megamm.checkpoint.draft_weights import DraftOrigin
from megamm.compat import cpu_device, fsdp, grad_norm, output, param_groups, saving, startup
from megamm.data.teaching import OfflineCollator
from megamm.data.workers import Workers
from megamm.models.scoring import Objective
from megamm.parallel.agreement import errors_shared, host_group
from megamm.training import changes
from megamm.training.arguments import parse_flags
from megamm.training.data_setup import build_collator, build_encoder, skip_policy
from megamm.training.datasets import DatasetProvider, provide_datasets
from megamm.training.draft_flags import check_draft_flags
from megamm.training.draft_setup import describe_draft, drafting, with_draft
from megamm.training.export import export_run
from megamm.training.feed import Feed
from megamm.training.flag_parsing import AddFlags
from megamm.training.flag_rules import check_flags
from megamm.training.job import Job
from megamm.training.layout_rules import plan_stages
from megamm.training.lora_setup import with_lora
from megamm.training.megatron_config import configure_megatron, set_connection_limit
from megamm.training.metrics import Metrics
from megamm.training.model_provider import Model, ModelProvider
from megamm.training.model_setup import architecture_for, loss_coefficients, processor_for
from megamm.training.optimizer_groups import check_components, group_overrides
from megamm.training.outputs import open_outputs
from megamm.training.run_state import RunState
from megamm.training.saving import Saver
from megamm.training.start import Start, find_start, open_weights
from megamm.training.summary import summary
from megamm.training.teacher_setup import Teacher, open_teacher, sizes_to_lay_out, teaching

from megatron.training.callbacks import Callback


@dataclass(frozen=True)
class Run:
    config: Any
    model_provider: ModelProvider
    data_iterators: Callable[..., Any]
    callbacks: list[Callback]


@contextlib.contextmanager
def start_run(
    dataset_provider: DatasetProvider, extra_args_provider: AddFlags | None, argv: Sequence[str] | None
) -> Iterator[Run]:
    job = Job()
    with job.failing_together():
        args = parse_flags(sys.argv[1:] if argv is None else argv, extra_args_provider)
        if args.drafting:
            check_draft_flags(args)
        check_flags(args)
        set_connection_limit(args)
        timeout = timedelta(minutes=args.distributed_timeout_minutes)
        job.meet(timeout)

        start = find_start(args)
        source, resumed = start.source, start.resumed
        stock = architecture_for(args, source)
        architecture, adapter = (
            with_draft(args, stock, start) if args.drafting else with_lora(args, stock, start.adapter)
        )
        if resumed is not None:
            changes.check_same_model(args, source, architecture, resumed)
            changes.inherit_processor_flags(args, resumed)
        teacher = open_teacher(args)
        sizes = sizes_to_lay_out(architecture.sizes, teacher)
        stages = plan_stages(args, sizes)
        args.global_batch_size = args.global_batch_size or _packs_at_once(args)
        check_components(args, architecture)
        log = open_outputs(
            args, job, start, [x.folder for x in (adapter and adapter.store, teacher and teacher.source) if x]
        )
        output.send_megatron_output_to(log)

        processor = processor_for(args, source)
        encoder = build_encoder(processor, architecture)
        datasets = provide_datasets(dataset_provider, args)
        collator, distillation = teaching(
            args, build_collator(args, architecture, encoder, datasets), architecture, teacher
        )
        objective = Objective(loss_coefficients(args, architecture), distillation)
        if args.drafting:
            collator, objective = drafting(args, collator, architecture)
        workers = Workers(collator, args.num_workers)
        job.before_failing.append(workers.kill)

        group = job.start_process_groups(args.distributed_backend, timeout)
        args.distributed_backend = torch.distributed.get_backend()
        if isinstance(collator, OfflineCollator):
            with errors_shared(group):
                collator.logits.check_rows(job.rank, job.size)
        weights, origin = open_weights(start, architecture, args, group, adapter)
        taught_by = _with_weights(teacher, args, group) if teacher else None
        models = ModelProvider(args, Model(architecture, weights), taught_by, objective, stages, job.device, group)
        feed = Feed(args, workers, group, job.device, lambda: models.layout, skip_policy(args, job.rank, job.say))
        data = changes.describe_data(args, datasets["train"], feed.loaders["train"], processor)
        keeps_position = resumed is not None and changes.keeps_position(args, data, resumed)

        _patch_megatron(job.device)
        param_groups.add_group_overrides(group_overrides(args, architecture))
        config = configure_megatron(args, sizes, stages, train_iters=feed.steps["train"], eval_iters=feed.eval_iters)
        metrics = Metrics(args, job, group, feed, collator.cost, models)
        state = RunState(args, job, group, weights, models, feed.loaders["train"], resumed, keeps_position)
        describe = amending(source.describer(processor), architecture, start.hf_address)
        saver = Saver(
            args,
            state,
            metrics,
            describe,
            **origin,
            data=data,
            model=changes.describe_model(architecture),
            teacher=changes.describe_teacher(args),
        )
        saving.save_with(saver.save)
        job.say(summary(args, job, start, architecture, encoder.template, feed, stages, log.name))
        if isinstance(adapter, DraftOrigin):
            job.say(describe_draft(args, architecture, adapter))

        if resumed is not None and (notice := changes.teacher_notice(args, resumed)):
            job.say(f"  notice   {notice}")

        with saver.saving_if_stopped():
            yield Run(config, models, feed.provider(), [models, state, metrics, feed, saver])

        patient = host_group(timedelta(days=1))  # The others wait while rank 0 writes a large export.
        if saver.steps_done < feed.steps["train"]:
            job.say(f"stopped after step {saver.steps_done} of {feed.steps['train']}")
        elif args.export_hf is not None:
            export_run(args, models.optimizer.weights_to_save(), weights, describe, patient)
            job.say(f"exported to {args.export_hf}")
            if architecture.lora and not (args.merge_lora or start.hf_address):
                job.say("notice: the adapter's base is no Hugging Face model. Export that too, or use --merge-lora")
        workers.close()
        job.finish(patient)


def _with_weights(teacher: Teacher, args: Namespace, group: torch.distributed.ProcessGroup) -> Model:
    weights, _ = open_weights(Start(teacher.source, args.teacher_model), teacher.architecture, args, group)
    return Model(teacher.architecture, weights)


def _packs_at_once(args: Namespace) -> int:
    sharing = args.tensor_model_parallel_size * args.pipeline_model_parallel_size * args.context_parallel_size
    return args.micro_batch_size * args.world_size // sharing


def _patch_megatron(device: torch.device) -> None:
    if device.type == "cpu":
        cpu_device.run_megatron_on_cpu()
    startup.skip_native_kernels()
    grad_norm.use_accurate_grad_norm()
    fsdp.use_presharded_fsdp()
