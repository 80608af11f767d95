"""Takes torchrun's arguments. `--nproc-per-node gpus` means the node's GPUs, or 1 without any."""

import functools
import logging
import os
import sys
from argparse import Namespace
from unittest import mock

from megamm.launcher import slurm
from megamm.launcher.history import History
from megamm.launcher.reports import Event, Inbox
from megamm.launcher.stop_requests import StopRequests


def main() -> None:
    _log_to_console()
    slurm.take_cores_of_all_tasks()
    inbox = Inbox()

    def leave_at_once() -> None:
        inbox.remove()
        slurm.requeue(has_saved=False)
        os._exit(0)

    stop = StopRequests(before_any_rank=leave_at_once)
    try:
        args = _parse_arguments()
        history = History(args.max_restarts)
        code = _run_torchrun(args, history, inbox, stop)
    finally:
        inbox.remove()
    has_work_left = history.phase is not Event.FINISHED and not history.was_refused
    if stop.count and has_work_left and (args.node_rank == 0 or code):  # srun ends all nodes once one has failed.
        slurm.requeue(history.has_saved)
    sys.exit(code)


def _log_to_console() -> None:
    """Unlike `print`, a log survives a full disk under the console."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("launcher: %(message)s"))
    log = logging.getLogger("megamm.launcher")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def _parse_arguments() -> Namespace:
    # torch is imported only now: that takes seconds, in which a signal must not be fatal.
    import torch.distributed.run

    args = torch.distributed.run.parse_args(sys.argv[1:])
    args.signals_to_handle = "SIGINT,SIGHUP,SIGQUIT"
    if args.nproc_per_node == "gpus":
        args.nproc_per_node = str(torch.cuda.device_count() or 1)
    if args.redirects == args.tee == "0" and not args.local_ranks_filter:
        args.log_dir = args.log_dir or os.devnull  # or each restart would need room for folders in TMPDIR
    return args


def _run_torchrun(args: Namespace, history: History, inbox: Inbox, stop: StopRequests) -> int:
    import torch.distributed.launcher.api
    import torch.distributed.run
    from torch.distributed.elastic.multiprocessing import SignalException

    from megamm.launcher.agent import Agent

    agent = functools.partial(Agent, history, inbox, stop)
    try:
        with mock.patch.object(torch.distributed.launcher.api, "LocalElasticAgent", agent):
            torch.distributed.run.run(args)
    except SystemExit as end:
        return int(end.code or 0)
    except SignalException as interruption:
        return 128 + interruption.sigval
    return 0


if __name__ == "__main__":
    main()
