"""Keeps several runs alive side by side, and has them take their steps in turn."""

import functools
import multiprocessing
import multiprocessing.connection
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import pretrain_vlm
from benchmarks.tower_placement.inputs import RANKS, Setting
from megamm.commands.check.local_ranks import run_ranks
from megamm.data.batch import Batch, Work
from megamm.data.forked_pool import end_with_parent
from megamm.models.flops import FlopCounter

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext

LINK_BYTES = 2**21
_FORK = multiprocessing.get_context("fork")


class Run:
    """A real run whose ranks wait between steps."""

    def __init__(self, setting: Setting, folder: Path, steps: int, logs: Path) -> None:
        self.words, self._logs = setting.words(folder, steps), logs
        self._pipes, of_ranks = zip(*(_FORK.Pipe() for _ in range(RANKS)), strict=True)
        frozen = ("vision", "projector") if setting.towers == "frozen" else ()
        words = [*self.words, "--megatron-log", str(logs / "megatron.log"), "--data-cache-path", str(logs / "cache")]
        train = functools.partial(pretrain_vlm.main, words, callbacks=[_TakeTurns(of_ranks, frozen)])
        logs.mkdir()
        start_ranks = functools.partial(run_ranks, functools.partial(_never_orphaned, train), RANKS, logs, _FORK)
        self._process = _FORK.Process(target=_never_orphaned, args=(start_ranks,))
        self._process.start()

    def reports(self) -> list[dict[str, Any]]:
        """Waits until all ranks wait, and returns what each says of its last step."""
        for pipe in self._pipes:
            if pipe not in multiprocessing.connection.wait([pipe, self._process.sentinel]):
                raise SystemExit("".join(path.read_text() for path in sorted(self._logs.glob("rank*.log"))))
        return [pipe.recv() for pipe in self._pipes]

    def go_on(self) -> None:
        for pipe in self._pipes:
            pipe.send(True)

    def stop(self) -> None:
        for pipe in self._pipes:
            pipe.send(False)
        self._process.join()


def _never_orphaned(job: Callable[[], object]) -> None:
    """If the benchmark is killed, its ranks would wait for their turn for ever."""
    end_with_parent(os.getppid())
    job()


class _TakeTurns(Callback):
    """A step's time runs from one wait to the next, so it holds all that the step costs, the data's wait included."""

    def __init__(self, pipes: Any, frozen: Collection[str]) -> None:
        self._pipes, self._frozen = pipes, frozen
        self._batches: list[Batch] = []
        self._parts = defaultdict[str, float](float)

    def on_train_start(self, context: CallbackContext) -> None:
        stage = unwrap_model(context.model[0])
        self._flops = FlopCounter(stage.architecture, self._frozen)
        stage.register_forward_pre_hook(lambda _, args: self._batches.append(args[0]))
        if stage.layout.pp.size == 1:
            self._time_parts(stage, context.optimizer)
        self._has_pipeline = stage.layout.pp.size > 1
        self._trained = sum(x.numel() for x in stage.parameters() if x.requires_grad)
        self._wait({})

    def on_train_step_end(self, context: CallbackContext) -> None:
        seconds, line = time.perf_counter() - self._started, context.user_state["metrics"]
        micro_batches = [
            {
                "rows": batch.rows,
                "lengths": batch.split.lengths,
                "work": batch.work._asdict(),
                **self._split(batch.work),
            }
            for batch in self._batches
        ]
        if not self._has_pipeline:
            self._parts["link"] = _seconds_to_send(LINK_BYTES)
        report = {"seconds": seconds, "metrics": line, "micro_batches": micro_batches, "parts": dict(self._parts)}
        report["trained_values"] = self._trained
        self._batches, self._parts = [], defaultdict(float)
        self._wait(report)

    def _split(self, work: Work) -> dict[str, float]:
        """Returns the useful FLOPs of all passes, by part."""
        layers = self._flops(Work(tokens=work.tokens, attended=work.attended))
        head = self._flops(Work(supervised_tokens=work.supervised_tokens))
        return {"layer_flops": layers, "head_flops": head, "tower_flops": self._flops(work) - layers - head}

    def _wait(self, report: dict[str, Any]) -> None:
        pipe = self._pipes[dist.get_rank()]
        pipe.send(report)
        if not pipe.recv():
            raise SystemExit
        self._started = self._marked = time.perf_counter()

    def _time_parts(self, stage: Any, optimizer: Any) -> None:
        """Each hook gives the time since the one before it to a part of the model."""

        def ends(part: str, *_: Any) -> None:
            now = time.perf_counter()
            self._parts[part] += now - self._marked
            self._marked = now

        def before_layers(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            ends("rest")
            kwargs["inputs_embeds"].register_hook(functools.partial(ends, "layers backward"))

        def after_layers(module: Any, args: Any, output: Any) -> None:
            ends("layers forward")
            output.last_hidden_state.register_hook(functools.partial(ends, "head"))

        def update(step: Any) -> Any:
            ends("rest")
            result = step()
            ends("update")
            return result

        optimizer.step = functools.partial(update, optimizer.step)
        tower = stage.hf.model.visual
        tower.register_forward_pre_hook(functools.partial(ends, "rest"))
        tower.register_forward_hook(functools.partial(ends, "towers forward"))
        stage.hf_decoder.register_forward_pre_hook(before_layers, with_kwargs=True)
        stage.hf_decoder.register_forward_hook(after_layers)
        if not self._frozen:
            tower.patch_embed.proj.weight.register_hook(functools.partial(ends, "towers backward"))


def _seconds_to_send(size: int) -> float:
    tensor = torch.zeros(size, dtype=torch.uint8)
    dist.barrier()
    started = time.perf_counter()
    dist.broadcast(tensor, 0)
    dist.broadcast(tensor, 1)
    return (time.perf_counter() - started) / 2
