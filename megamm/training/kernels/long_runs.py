"""`--fused-kernels auto` on a CPU: compiles for a run that is long enough to repay that."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from megamm.config import Config
from megamm.data.batch import Work
from megamm.data.loader.loader import Loader
from megamm.kernels.choice import active
from megamm.kernels.trial.comparison import TrialInputs
from megamm.parallel.agreement import gather_objects
from megamm.training.kernels.choices import compilation_choice
from megamm.training.kernels.fallback import settle
from megamm.training.setup.model import compute_dtype

# Floating-point operations for each thread: two hours' worth. Compiling saves 2 to 3% and takes about a minute.
_LONG_RUN = 1e15


def compile_if_long(
    config: Config,
    train: Loader,
    steps: int,
    cost: Callable[[Work], float],
    group: dist.ProcessGroup,
    say: Callable[[str], None],
) -> None:
    """Every rank must call it, before the model is built. The work is counted and not timed, so that runs repeat."""
    if config.kernels.fused != "auto" or config.data.skip_train or not steps:
        return
    least_a_pack = _LONG_RUN * sum(gather_objects(torch.get_num_threads(), group)) / config.batch_sizes.packs_in(steps)
    tokens = config.data.seq_length
    full_pack = cost(Work(tokens=tokens, supervised_tokens=tokens, attended=tokens**2))
    # Only a run that may be long, with room for costly towers, has its first packs measured for this.
    if 10 * full_pack >= least_a_pack and train.mean_cost_of_first_packs() >= least_a_pack:
        device = torch.device("cpu")
        choice, inputs = compilation_choice(config, device, pays=True), TrialInputs(device, compute_dtype(config.bf16))
        settle(active(), [choice], inputs, group, lambda text: say(f"notice: {text}"))
