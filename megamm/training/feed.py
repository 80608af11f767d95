"""Connects the loaders to Megatron's loop, which says when a step starts and then pulls its micro-batches."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.config import Config
from megamm.data.batch import Batch
from megamm.data.loader.loader import Loader
from megamm.data.loader.pending_step import Rewrite
from megamm.data.loader.skipped_rows import Policy
from megamm.data.loader.staging import Stager
from megamm.data.loader.workers import Workers
from megamm.parallel.agreement import errors_shared
from megamm.parallel.layout import Layout
from megamm.training.setup.data import feature_cache, stored_lengths, stream_settings

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config


class Feed(Callback):
    def __init__(
        self,
        config: Config,
        workers: Workers,
        group: dist.ProcessGroup,
        device: torch.device,
        layout: Callable[[], Layout],
        policy: Policy,
    ) -> None:
        """Counts the packs of every set that is read whole. Every rank must call it."""
        self._device, self._layout, self._config = device, layout, config
        self._evaluated_at: int | None = None
        self._training_ended = False
        self.loaders: dict[str, Loader] = {}
        self.steps: dict[str, int] = {}
        self.scored: set[str] = set()  # the sources that gave the latest evaluation a supervised token
        self.rewrite_for: Callable[[int], Rewrite | None] = lambda step: None  # of a training step
        stager = Stager(device, threaded=workers.count > 0)
        with errors_shared(group):
            cache = feature_cache(config, stager)
        for name in workers.setup.datasets:
            training = name == "train"
            if not training and config.steps.eval_iters == 0:
                continue
            options, shape = stream_settings(config, name)
            stored = stored_lengths(config, workers.setup, name) if shape.whole_epochs else None
            loader = self.loaders[name] = Loader(name, workers, options, shape, group, policy, stored, stager, cache)
            if training:
                self.steps[name] = self._count_training_steps(0, 0)
            else:
                self.steps[name] = loader.count_steps(1, at_most=config.steps.eval_iters)

    def resume(self, resumed: Checkpoint, keeps_position: bool) -> list[str]:
        """Goes on from a checkpoint, and returns notices. Every rank must call it."""
        manifest = resumed.manifest
        notices = self.loaders["train"].restore(manifest["position"], manifest["data"]) if keeps_position else []
        # With other data or another batch size, what is left may take more steps or fewer.
        self.steps["train"] = self._count_training_steps(resumed.iteration, resumed.packs)
        return notices

    def _count_training_steps(self, steps_done: int, packs_done: int) -> int:
        """Returns the steps of the whole run, and tells the loader the sizes of those that are left."""
        flags, sizes, train = self._config.steps, self._config.batch_sizes, self.loaders["train"]
        train.step_sizes = functools.partial(sizes.after, packs_done)
        if flags.epochs is not None:
            return steps_done + train.count_steps(flags.epochs)
        if flags.samples is not None:
            return steps_done + sizes.steps_between(packs_done, flags.samples)
        return flags.iters or 0

    def end_training_at(self, step: int) -> None:
        """Makes that step the last. The run then ends as it would have after all of them."""
        self.steps["train"] = get_run_config().train.train_iters = step
        get_run_config().train.exit_interval = None

    @property
    def eval_iters(self) -> int:
        return self.steps.get("valid") or self.steps.get("test", 0)

    def provider(self) -> Callable[..., Any]:
        def data_iterators(sample_counts: Any, vp_stage: int | None = None) -> list[Iterator[Batch] | None]:
            by_set = {name: x.micro_batches(self._device, with_media=not vp_stage) for name, x in self.loaders.items()}
            return [by_set.get(name) for name in ("train", "valid", "test")]

        vars(data_iterators)["is_distributed"] = True  # every rank reads for itself
        return data_iterators

    def on_train_start(self, context: CallbackContext) -> None:
        state, train = context.train_state, self.loaders["train"]
        state.do_valid = "valid" in self.loaders
        train.begin(self._layout(), self.steps["train"] - state.iteration, train.position)

    def on_train_step_start(self, context: CallbackContext) -> None:
        step = context.train_state.iteration + 1
        self.loaders["train"].start_step(rescale_weights=True, rewrite=self.rewrite_for(step))
        if step == self.steps["train"]:  # An exit now would skip the last validation.
            get_run_config().train.exit_interval = None

    def on_train_end(self, context: CallbackContext) -> None:
        self._training_ended = True
        if context.train_state.iteration < self.steps["train"]:  # Another stage follows.
            context.train_state.do_test = False
        if self._evaluated_at == context.train_state.iteration:  # Megatron would validate these weights again.
            context.train_state.do_valid = False
        if not context.train_state.do_valid:
            self._switch_to_test()

    def on_eval_start(self, context: CallbackContext) -> None:
        self._begin_scoring("valid")

    def on_eval_step_start(self, context: CallbackContext) -> None:
        self._start_scoring_step("valid")

    def on_eval_end(self, context: CallbackContext) -> None:
        self._evaluated_at = context.train_state.iteration
        if self._training_ended:
            self._switch_to_test()

    def on_test_start(self, context: CallbackContext) -> None:
        self._begin_scoring("test")

    def on_test_step_start(self, context: CallbackContext) -> None:
        self._start_scoring_step("test")

    def _begin_scoring(self, name: str) -> None:
        self.scored.clear()
        self.loaders[name].begin(self._layout(), self.steps[name])

    def _start_scoring_step(self, name: str) -> None:
        loader = self.loaders[name]
        loader.start_step(rescale_weights=False)
        if loader.work.weight:
            self.scored.add(loader.source)

    def _switch_to_test(self) -> None:
        """Megatron has one step count for both sets."""
        get_run_config().validation.eval_iters = self.steps.get("test", 0)
