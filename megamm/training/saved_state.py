"""Saves and restores the state of a run. Megatron's loop decides when."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.checkpoint.optimizer_state import MOMENTS, Pieces
from megamm.checkpoint.rng_state import capture_rng, restore_rng
from megamm.config import Config
from megamm.data.loader.loader import Loader
from megamm.errors import UserError
from megamm.parallel.agreement import errors_shared
from megamm.parallel.pieces import piece_of
from megamm.parallel.transfer import fill
from megamm.training.model_provider import ModelProvider
from megamm.training.ranks.job import Job
from megamm.training.stages.boundaries import late_parts

from megatron.training.callbacks import Callback, CallbackContext


@dataclass
class RunState(Callback):
    """What a checkpoint holds besides the description of the model. Must precede the feed among the callbacks."""

    config: Config
    job: Job
    group: dist.ProcessGroup
    models: ModelProvider
    loader: Loader
    resumed: Checkpoint | None
    optimizer_steps: int = 0
    schedule_steps: int = 0  # since the learning rate's schedule began

    def pieces(self) -> Pieces:
        config, weights, optimizer = self.config, self.models.weights, self.models.optimizer
        pieces = weights.by_key(optimizer.weights_to_save())
        if self.job.rank == 0:
            pieces |= {key: piece_of(tensor) for key, tensor in weights.carried.items()}
        if not config.checkpoints.no_save_optim:
            for moment in MOMENTS:
                pieces |= self._moments(moment, optimizer.moments_to_save(moment))
        if not config.checkpoints.no_save_rng:
            pieces |= {self._rng_key(name): piece_of(state) for name, state in capture_rng(self.job.device).items()}
        return pieces

    def fields(self) -> dict[str, Any]:
        config, weights = self.config, self.models.weights
        optimizer = {
            "name": config.optimizer.name,
            "steps": self.optimizer_steps,
            "schedule": self.schedule_steps,
            "schedule_packs": self._scheduler.num_steps,
            "frozen": list(config.optimizer.freeze),
            "late_parts": late_parts(config, self.resumed),
        }
        if config.optimizer.name == "muon":
            optimizer["muon_skips_routers"] = config.muon.skips_routers
        return {
            "flags": list(config.recorded_argv),
            "command": config.command_checksum,
            "packs": self._train_state.consumed_train_samples,
            "tied": {key: twin for key in weights.placements if (twin := weights.saved_as(key)) != key},
            "optimizer": None if config.checkpoints.no_save_optim else optimizer,
            "rng": None if config.checkpoints.no_save_rng else self._layout,
            "position": self.loader.state(),
        }

    def on_data_init_start(self, context: CallbackContext) -> None:
        self._scheduler, self._train_state = context.scheduler, context.train_state
        if (resumed := self.resumed) is None:
            return
        state, flags = context.train_state, self.config.checkpoints
        state.iteration = state.resume_iteration = resumed.iteration
        state.consumed_train_samples = resumed.packs
        if not (flags.no_load_optim or (flags.no_save_optim and not resumed.manifest["optimizer"])):
            with errors_shared(self.group):
                self._restore_optimizer(resumed)

    def on_train_start(self, context: CallbackContext) -> None:
        resumed = self.resumed
        if resumed and resumed.manifest["rng"] == self._layout and not self.config.checkpoints.no_load_rng:
            restore_rng(lambda name: resumed.read(self._rng_key(name)), self.job.device)
            return
        if resumed and not self.config.checkpoints.no_load_rng:
            self.job.say("  notice   the checkpoint has no random state for this layout, so dropout is seeded anew")
        # Megatron seeds a stage's ranks alike. Here no two ranks apply dropout to the same values.
        torch.manual_seed(self.config.seed + self.job.rank + self.job.size * context.train_state.iteration)

    def on_train_step_end(self, context: CallbackContext) -> None:
        if not context.skipped_iter:
            self.optimizer_steps += 1
            self.schedule_steps += 1

    def take_weights_from(self, checkpoint: Checkpoint) -> None:
        models = self.models
        for pieces in (*(stage.pieces() for stage in models.stages), models.optimizer.masters_to_load()):
            fill(models.weights.by_key(pieces), checkpoint.read)

    def go_back_to(self, checkpoint: Checkpoint) -> None:
        """Takes the weights, the optimizer's state and the schedule's position from a checkpoint of this run."""
        self.take_weights_from(checkpoint)
        self.schedule_steps = 0
        self._scheduler.step(increment=-self._scheduler.num_steps)
        self._restore_optimizer(checkpoint)

    def _restore_optimizer(self, resumed: Checkpoint) -> None:
        saved, kind = resumed.manifest["optimizer"], self.config.optimizer.name
        remedy = "Pass --no-load-optim to go on with a fresh optimizer and schedule."
        if saved is None or saved["name"] != kind:
            other = f" It was trained with --optimizer {saved['name']}." if saved else ""
            raise UserError(f"{resumed.folder} has no state of --optimizer {kind}.{other} {remedy}")
        if saved.get("muon_skips_routers", False) != self.config.muon.skips_routers:
            how = "without" if self.config.muon.skips_routers else "with"
            raise UserError(f"{resumed.folder} was trained {how} --moe-router-skip-muon. {remedy}")
        late = late_parts(self.config, resumed)
        for moment in MOMENTS:
            pieces = self.models.optimizer.moments_to_load(moment)
            for name, held in pieces.items():
                stored = self._moments(moment, {name: held})
                if all(key in resumed for key in stored):
                    fill(stored, resumed.read)
                elif late.get(self.models.architecture.part_of(name)) != saved["steps"]:  # else it starts now, at 0
                    raise UserError(f"{name} was frozen in {resumed.folder}, but --freeze now trains it. {remedy}")
        self.optimizer_steps = saved["steps"]
        if self.config.optimizer.has_adam:
            self.models.optimizer.set_adam_steps(saved["steps"])
        self._restore_schedule(resumed)

    def _restore_schedule(self, resumed: Checkpoint) -> None:
        config, saved = self.config, resumed.manifest["optimizer"]
        if config.stages.own_schedules and config.stages.begins_after(resumed.iteration):
            return
        self.schedule_steps = saved["schedule"]
        sizes, data = config.steps.batch_size_schedule, resumed.manifest["data"]
        # After a skipped step, the number of steps no longer says which sizes they had.
        if config.steps.samples or (sizes and sizes == data.get("step_batch_size_schedule")):
            packs = saved.get("schedule_packs", saved["schedule"] * data["global_batch_size"])
        else:
            packs = config.batch_sizes.packs_in(saved["schedule"])
        self._scheduler.step(increment=packs)

    def _moments(self, moment: str, pieces: Pieces) -> Pieces:
        return {f"optimizer.state.{moment}.{key}": held for key, held in self.models.weights.by_key(pieces).items()}

    @property
    def _layout(self) -> dict[str, Any]:
        sizes = {name: getattr(self.models.layout, name).size for name in ("tp", "cp", "pp", "dp")}
        return {"device": self.job.device.type, **sizes}

    def _rng_key(self, name: str) -> str:
        return f"rng_state.{self.job.rank}.{name}"
