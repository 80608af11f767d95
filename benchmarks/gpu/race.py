"""megamm beside HF Trainer and TRL, on the same packs in the same steps. A card holds one side at a time."""

import itertools
import statistics
from collections.abc import Sequence

from benchmarks.gpu import speed
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.jobs import JobFailed
from benchmarks.gpu.runner import StageFailed
from benchmarks.gpu.steps import Step, median_speed
from benchmarks.trainer_race.protocol import Setting, Task

MFU_TARGETS, RATIO_TARGETS = (0.45, 0.52), (1.3, 1.5)
OUT_OF_MEMORY = "out of memory"
# By bf16: of each step's loss, and of the first gradient norm, which says more of a model with random weights.
_TOLERANCES = {False: (1e-4, 1e-3), True: (1e-2, 5e-2)}
Results = dict[Setting, list[Step]]


def race(bench: Bench, task: Task, micro_batches: Sequence[int] = (1,), targets: bool = False) -> None:
    """Each side runs with each number of packs a micro-batch. A side's best stands for it."""
    faults: list[str] = []
    ours = _run_megamm(bench, task, micro_batches, faults)
    if ours and targets:
        mfu = speed.median_mfu(ours[_fastest(bench, ours)][bench.scale.warm_up :])
        text = f"MFU {mfu:.1%}; targets: {_verdicts(mfu, MFU_TARGETS, '.0%')}"
        bench.report.figure("mfu", text, headline=True, mfu=mfu)
    theirs = _run_opponents(bench, task, micro_batches, faults)
    if ours and theirs:
        first, *others = (ours | theirs).items()
        for setting, steps in others:
            if difference := disagreement(first[1], steps, task.bf16):
                faults.append(f"{first[0]} and {setting} did not train alike: {difference}")
        _report_ratio(bench, ours, theirs, targets, valid=not faults)
    else:
        faults.append("no setting of one side ran")
    if one_pack := ours.get(Setting("megamm", 1)):
        speed.report_plan(bench, task, one_pack)
    if faults:
        raise StageFailed("\n".join(faults))


def disagreement(steps: list[Step], others: list[Step], bf16: bool) -> str | None:
    """What shows that two runs did not do the same work, if anything does."""
    of_loss, of_norm = _TOLERANCES[bf16]
    if (tokens := [step.tokens for step in steps]) != (other_tokens := [step.tokens for step in others]):
        return f"tokens {tokens} and {other_tokens}"
    if not abs(steps[0].grad_norm - others[0].grad_norm) <= of_norm * steps[0].grad_norm:
        return f"gradient norms {steps[0].grad_norm:.5f} and {others[0].grad_norm:.5f} in step 1"
    for number, (one, other) in enumerate(zip(steps, others, strict=True), 1):
        if not abs(one.loss - other.loss) <= of_loss * one.loss:
            return f"losses {one.loss:.5f} and {other.loss:.5f} in step {number}"
    return None


def _run_megamm(bench: Bench, task: Task, micro_batches: Sequence[int], faults: list[str]) -> Results:
    results = {}
    for setting in (Setting("megamm", size) for size in micro_batches):
        try:
            results[setting] = speed.run_megamm(bench, task, setting)
        except JobFailed as error:
            _note_failure(bench, setting, OUT_OF_MEMORY if error.out_of_memory else str(error), faults)
        else:
            speed.report_speed(bench, setting, results[setting], headline=True)
    return results


def _run_opponents(bench: Bench, task: Task, micro_batches: Sequence[int], faults: list[str]) -> Results:
    has_liger, variants = bench.machine["versions"]["liger-kernel"], ["padding-free"]
    if has_liger and not bench.emulated:
        # Liger's RoPE stays in the process, so it comes second. A CPU would compile for minutes.
        variants = ["padding-free compiled", "padding-free liger"] if bench.on_gpu else ["padding-free liger"]
    elif bench.scale.tiny:
        why = "Triton's interpreter has no bf16" if has_liger else "it is not installed"
        bench.report.say(f"  notice: this dry run leaves Liger out, as {why}")
    else:
        faults.append("the opponents need Liger. Run `make gpu-wheels`, or install megamm's extra gpu-benchmarks")
        return {}
    # A tower that trains may not fit beside a whole pack's decoder. Recomputing it alone costs them least.
    towers = [""] if task.freezes_tower else ["", " tower-recomputed"]
    settings = [
        Setting(trainer, size, variant + tower)
        for variant, tower, size, trainer in itertools.product(variants, towers, micro_batches, ("hf", "trl"))
    ]
    running: Results = {setting: [] for setting in settings}
    results: Results = {}

    def note(message: tuple[Setting, Step | str]) -> None:
        setting, news = message
        if isinstance(news, str):
            _note_failure(bench, setting, news, faults)
            return
        bench.report.record("step", setting=str(setting), **news._asdict())
        running[setting].append(news)
        if len(running[setting]) == bench.scale.steps:
            results[setting] = running[setting]
            speed.report_speed(bench, setting, results[setting])

    try:
        bench.jobs.run("benchmarks.gpu.opponents:sweep", task, settings, bench.contents["packs"], on_message=note)
    except JobFailed as error:
        faults.append(str(error))
    return results


def _note_failure(bench: Bench, setting: Setting, reason: str, faults: list[str]) -> None:
    """A setting may be too large for the card. Any other failure makes the race unfair."""
    bench.report.record("failure", setting=str(setting), reason=reason)
    bench.report.say(f"  {setting}: {reason}")
    if reason != OUT_OF_MEMORY:
        faults.append(f"{setting} failed")


def _fastest(bench: Bench, results: Results) -> Setting:
    return max(results, key=lambda setting: median_speed(results[setting][bench.scale.warm_up :]))


def _report_ratio(bench: Bench, ours: Results, theirs: Results, targets: bool, valid: bool) -> None:
    own, other = _fastest(bench, ours), _fastest(bench, theirs)
    pairs = list(zip(ours[own], theirs[other], strict=True))
    ratios = [one.speed / two.speed for one, two in pairs[bench.scale.warm_up :]]
    ratio, apart = statistics.median(ratios), max(abs(two.loss / one.loss - 1) for one, two in pairs)
    text = f"{ratio:.2f} times (from {min(ratios):.2f} to {max(ratios):.2f}) the best opponent ({other})"
    text += f"; losses within {apart:.1e}"
    if not valid:
        text += "; NOT VALID, as a setting failed or the sides disagree"
    elif targets:
        text += f"; targets: {_verdicts(ratio, RATIO_TARGETS, '.1f')}"
    values = {"setting": str(own), "opponent": str(other), "ratio": ratio, "losses_apart": apart, "valid": valid}
    bench.report.figure("ratio", text, headline=True, **values)


def _verdicts(figure: float, targets: Sequence[float], style: str) -> str:
    return ", ".join(f"{target:{style}} {'met' if figure >= target else 'missed'}" for target in targets)
