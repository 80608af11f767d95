"""Prepares everything that `pretrain()` is handed, cheapest checks first, and finishes up after it."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megamm.checkpoint.export.folder import what_it_holds
from megamm.checkpoint.lock import sole_writer
from megamm.compat import cpu_device, fsdp, listed_args, output, param_groups, saving, startup
from megamm.config import Config
from megamm.config.evaluation import BEST_FLAGS
from megamm.data.loader.workers import Workers
from megamm.data.sources import hub_sets
from megamm.flags.megatron_args import DatasetProvider, call_provider
from megamm.flags.parser import AddFlags, read_flags
from megamm.flags.review import Review
from megamm.flags.script_flags import WITHHELD
from megamm.kernels.host_memory import keep_fewer_onednn_kernels
from megamm.launcher.reports import Event, report
from megamm.objectives.objective import Running
from megamm.objectives.stored import describe_model
from megamm.parallel.agreement import errors_shared, host_group
from megamm.storage import as_path, retries
from megamm.training.care.callbacks import with_care
from megamm.training.evaluation.best import MissedValidation, Selection
from megamm.training.evaluation.scoring import ReplyScoring
from megamm.training.evaluation.skip_train import SkippedTraining, review_without_training
from megamm.training.export import describe_run, export_run, trained_in_fp32
from megamm.training.feed import Feed
from megamm.training.heap import Heap
from megamm.training.joining import Joining, joins_packs
from megamm.training.kernels.determinism import set_determinism
from megamm.training.kernels.long_runs import compile_if_long
from megamm.training.model_provider import ModelProvider
from megamm.training.ranks.job import Job
from megamm.training.ranks.node_settings import set_optimizer_threads
from megamm.training.router_biases import BiasUpdate
from megamm.training.saved_state import RunState
from megamm.training.saving import Saver
from megamm.training.setup import changes
from megamm.training.setup.data import open_data_setup, skip_policy
from megamm.training.setup.datasets import checked_datasets
from megamm.training.setup.megatron_config import configure_megatron, set_connection_limit
from megamm.training.setup.mock_data import provider_for
from megamm.training.setup.optimizer_groups import group_overrides
from megamm.training.setup.outputs import open_outputs
from megamm.training.setup.recipe import Recipe, reviewed_recipe, sizes_to_lay_out
from megamm.training.setup.restart import after_restart
from megamm.training.setup.starting_point import describe_origin, download_weights
from megamm.training.stages.boundaries import check_resumes_within_stage, late_parts, next_stage_is_due
from megamm.training.stages.processes import answer
from megamm.training.stages.sequence import stage_of_this_process
from megamm.training.stopping import Stopping, stop_signals
from megamm.training.tower_phases import TowerPhases
from megamm.training.waits import FewerWaits
from megamm.training.watching.epochs import with_epoch_events
from megamm.training.watching.metrics import Metrics
from megamm.training.watching.metrics_file import UndoneLines
from megamm.training.watching.out_of_memory import advising_on_memory
from megamm.training.watching.profiling import check_profiling_fits, left_to_megatron, profilers
from megamm.training.watching.summary import summary
from megamm.training.watching.trackers import Trackers, check_clients, run_id_for
from megamm.training.watching.user_callbacks import load_callbacks

from megatron.training.callbacks import Callback


@contextlib.contextmanager
def start_run(
    provider: DatasetProvider,
    extra_args_provider: AddFlags | None,
    argv: Sequence[str] | None,
    task: str | None = None,
    has_own_loss: bool = False,
) -> Iterator["Run"]:
    """Yields the run that the flags describe, and finishes it. `task` is that of a script that has its own."""
    job = Job()
    with contextlib.ExitStack() as held, job.failing_together():
        parse = functools.partial(read_flags, extra_args_provider=extra_args_provider, task=task)
        config = parse(sys.argv[1:] if argv is None else argv)
        review = review_without_training(config, parse, job.say) if config.data.skip_train else Review.of_flags(config)
        config = review.config
        retries.set_timeout(config.data.storage_timeout)
        job.stop_signal.listen(stop_signals(config))
        takes_all_stages = config.stages.changes is not None and config.stages.number is None
        if takes_all_stages and not config.refusals:
            config = (review := Review(stage_of_this_process(job, config, parse, provider))).config
        if notice := set_connection_limit(config):
            job.say(notice)
        review.attempt(lambda config: check_profiling_fits(config, job.device.type == "cuda"))
        review.attempt(check_clients)
        review.attempt(set_determinism)
        own_callbacks = review.attempt_once(lambda config: load_callbacks(config.watching.callbacks)) or []
        if review.config.refusals:  # It raises them, with those of the model and the machine, and waits for no rank.
            reviewed_recipe(review, job.device)
        job.meet(timedelta(minutes=config.sharding.timeout_minutes))
        if config.checkpoints.save and job.rank == 0:  # before the folder is read, as another job could still change it
            held.enter_context(sole_writer(as_path(config.checkpoints.save), job.say))
        review.config = after_restart(review.config, job)
        keep_fewer_onednn_kernels()
        recipe = reviewed_recipe(review, job.device)
        check_resumes_within_stage(config, recipe.start.resumed)
        with advising_on_memory(recipe.config, recipe.objective, has_own_loss):
            run = Run(job, recipe, provider, own_callbacks, has_own_loss)
            with run.saver.saving_if_stopped():
                yield run
            goes_on = run.finish()
    if takes_all_stages and goes_on:
        answer()
    report(Event.FINISHED if goes_on or run.is_complete else Event.STOPPED)


class Run:
    """A prepared run. `megatron_config`, `data_iterators`, `model_provider` and `callbacks` are for `pretrain()`."""

    def __init__(
        self,
        job: Job,
        recipe: Recipe,
        dataset_provider: DatasetProvider,
        further_callbacks: list[Callback],
        has_own_loss: bool,
    ) -> None:
        # The data comes first, so that its workers are forked before CUDA and the process groups start.
        log = self._log = open_outputs(recipe)
        undone_lines = UndoneLines(recipe.config, job.say, is_first_attempt=not (log.seekable() and log.tell()))
        output.send_megatron_output_to(log)
        recipe.processor()  # Its errors come before the data is indexed.
        hub_sets.keep_commits(recipe.start.resumed.manifest.get("data_commits", {}) if recipe.start.resumed else {})
        dataset_provider = provider_for(dataset_provider, recipe.config, recipe.objective)
        with job.sharing_work():
            provided, config = call_provider(dataset_provider, recipe.config)
        recipe = recipe.with_config(config)
        self._job, self._recipe = job, recipe
        objective = recipe.objective
        data_setup = open_data_setup(config, objective, checked_datasets(provided, config))
        self._workers = Workers(data_setup, config.data.num_workers)
        job.before_failing.append(self._workers.kill)
        if job.device.type == "cuda":
            set_optimizer_threads(config)

        # The model, and the place in the data
        job.take_device(config.sharding.backend)
        download_weights(recipe.starts, config)
        group = job.start_process_groups(timedelta(minutes=config.sharding.timeout_minutes))
        config = config.with_values(distributed_backend=dist.get_backend())
        with errors_shared(group):
            for part in data_setup.parts:
                part.check_files(job.rank, job.size)
        models = ModelProvider(recipe, job.device, group)
        policy = skip_policy(config, job.rank, job.say)
        feed = Feed(config, self._workers, group, job.device, lambda: models.layout, policy)
        train, resumed = feed.loaders["train"], recipe.start.resumed
        data = changes.describe_data(config, train.dataset, train, recipe.processor())
        if resumed is not None and not config.data.skip_train:
            for notice in feed.resume(resumed, changes.keeps_position(config, data, resumed)):
                job.say(f"notice: {notice}")
        self._feed, self._train = feed, train
        if job.device.type == "cpu":
            compile_if_long(config, train, self._steps, data_setup.cost, group, job.say)
        self.model_provider, self.data_iterators = models, feed.provider()
        self.megatron_config = self._configure(config, feed)

        # The callbacks that watch and save
        state = RunState(config, job, group, models, train, resumed)
        remaining = range(resumed.iteration + 1 if resumed else 1, self._steps + 1)
        profiling = profilers(config, job.device.type == "cuda", remaining)
        fields = self._manifest_fields(group)
        with errors_shared(group):
            self._trackers = Trackers(config, fields["run_id"])
        job.before_failing.append(self._trackers.close_as_failed)
        towers = TowerPhases(recipe, models, feed.loaders, job.device) if data_setup.towers.all_stages else None
        metrics = Metrics(config, job, group, feed, data_setup.cost, models, self._trackers, log, towers)
        self._describe = describe_run(recipe, data_setup.encoder.template.end_token, group)
        self.saver = Saver(config, state, metrics, self._describe, **fields, data=data)
        saving.save_with(self.saver.save)
        waits = FewerWaits(group, lambda: metrics.logged)
        biases = [BiasUpdate(models, config.routers.bias_rate)] if config.routers.moves_bias else []
        stopping = Stopping(config, job, group, self.saver)
        self.callbacks = [stopping, undone_lines]
        if joins := joins_packs(config, objective, has_own_loss):
            self.callbacks.append(Joining(config, train, models.stages, job.device, group))
        self.callbacks += [models, state, waits, *biases, *metrics.callbacks, *profiling, feed, self.saver]
        if objective.rewriter:
            rewriter = objective.rewriter(Running(data_setup, models.stages, job.device, group, job.say))
            feed.rewrite_for = rewriter.for_step
            metrics.additions.append(rewriter.figures)
        if config.generation.metrics:
            scoring = ReplyScoring(recipe, job, group, models, self._workers, feed.loaders, self._trackers, stopping)
            metrics.set_additions.append(scoring.figures)
            self.callbacks.append(scoring)
        if config.data.skip_train:
            self.callbacks.append(SkippedTraining(feed))
        self._selection = None
        if any(map(config.value_of, BEST_FLAGS)):
            self._selection = Selection(state, objective, feed, metrics, self.saver, has_own_loss)
            self.callbacks.append(self._selection)
        if job.device.type == "cpu":
            self.callbacks.append(Heap())
        self.callbacks += further_callbacks
        if towers:
            self.callbacks.append(towers)
        self.callbacks = with_care(self.callbacks, state, metrics, self.saver, towers, fields | {"data": data}, log)

        job.say(summary(recipe, job.device, data_setup.encoder.template, feed, log.name, joins))
        for line in self._selection.summary if self._selection else ():
            job.say(line)
        for notice in recipe.notices(has_held_out=len(data_setup.datasets) > 1):
            job.say(f"  notice   {notice}")

    @property
    def _steps(self) -> int:
        """Those of the whole run, which an early stop lowers."""
        return self._feed.steps["train"]

    @property
    def is_complete(self) -> bool:
        """A run that is stopped after its last step still has its held-out sets to score."""
        return self.saver.steps_done >= self._steps and not self.saver.was_stopped

    def callbacks_with(self, own: Sequence[Callback]) -> list[Callback]:
        """Returns all that `pretrain()` is handed, given a script's own."""
        last = [MissedValidation(self._selection)] if self._selection else []
        return with_epoch_events([*self.callbacks, *own, *last], self._train)

    def finish(self) -> bool:
        """Returns whether a stage has ended, and the job is to go on with the next."""
        config, job = self._recipe.config, self._job
        patient = host_group(timedelta(days=1))  # for a large export. The job notices a rank that has stopped.
        if goes_on := next_stage_is_due(config, self.saver.was_stopped):
            job.say(f"stage {config.stages.number} has ended with step {self.saver.steps_done} of {self._steps}")
        elif self.saver.steps_done < self._steps:
            job.say(f"stopped after step {self.saver.steps_done} of {self._steps}")
        else:
            if self._selection:
                job.say(self._selection.outcome())
            self._export(patient)
        self._workers.close()
        job.finish(patient)
        self._trackers.close()  # last, as it may wait for the network
        self._log.flush()
        return goes_on

    def _export(self, group: dist.ProcessGroup) -> None:
        config, job, recipe = self._recipe.config, self._job, self._recipe
        if (folder := config.checkpoints.export) is None:
            return
        best = self._selection.final_step if self._selection else None
        if self._selection:
            self._selection.go_back_to_best()
        export_run(recipe, self.model_provider, self._describe, group)
        job.say(f"exported {f'step {best} ' if best else ''}to {folder}{what_it_holds(folder)}")
        if recipe.objective.architecture.lora and not (config.lora.merge or recipe.start.hf_address):
            job.say("notice: the adapter's base is no Hugging Face model. Export that too, or use --merge-lora")

    def _configure(self, config: Config, feed: Feed) -> Any:
        recipe, device = self._recipe, self._job.device
        if device.type == "cpu":
            cpu_device.run_megatron_on_cpu()
        startup.skip_native_kernels()
        fsdp.use_presharded_fsdp()
        late = late_parts(config, recipe.start.resumed)
        param_groups.add_group_overrides(group_overrides(config, recipe.objective.architecture, late))
        listed_args.list_args_with({**dict.fromkeys(config.script_settings, WITHHELD), "argv": [*config.recorded_argv]})
        # Megatron would log to W&B only beside TensorBoard, and under other names.
        seen = config.with_values(**left_to_megatron(config, device.type == "cuda"), wandb_project=None)
        sizes = sizes_to_lay_out(recipe.objective)
        return configure_megatron(seen, sizes, recipe.stages, train_iters=self._steps, eval_iters=feed.eval_iters)

    def _manifest_fields(self, group: dist.ProcessGroup) -> dict[str, Any]:
        """Returns the manifest's fields that no step changes. Every rank must call it."""
        config, start, objective = self._recipe.config, self._recipe.start, self._recipe.objective
        architecture, reference = objective.architecture, objective.reference
        compared = reference.start if reference and objective.needs.starting_model else None
        shared: list[dict[str, Any]] = [{"run_id": run_id_for(start.resumed)}]
        with errors_shared(group):
            if config.checkpoints.save and group.rank() == 0:
                shared[0] |= describe_origin(start, architecture, config, compared)
        dist.broadcast_object_list(shared, src=0, group=group)
        return shared[0] | {
            "data_commits": hub_sets.agreed_commits(group),
            "model": describe_model(architecture.additions, bool(architecture.lora)),
            "teacher": changes.describe_loss(config, objective),
            # With it, `megamm export` writes the same as --export-hf.
            "export": {"trained_in_fp32": trained_in_fp32(config, self.model_provider.weights)},
        }
