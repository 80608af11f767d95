"""A Slurm with all its files in one folder. Its two nodes are two daemons on loopback."""

import contextlib
import os
import re
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare")
_NODES = ("127.0.0.1", "127.0.0.2")  # These are their names, which the ranks must be able to look up.
_CONFIG = """
ClusterName=megamm
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=127.0.0.1 Port=6818 CPUs={cpus}
NodeName=127.0.0.2 NodeAddr=127.0.0.1 Port=6819 CPUs={cpus}
PartitionName=graceful Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=abrupt Nodes=ALL PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@contextlib.contextmanager
def running_cluster(folder: Path) -> Iterator[None]:
    """Within the block, Slurm's commands reach this cluster."""
    folder.mkdir()
    (key := folder / "munge.key").write_bytes(secrets.token_bytes(128))
    key.chmod(0o600)
    (config := folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, cpus=max(os.cpu_count() or 1, 8)))
    os.environ["SLURM_CONF"] = str(config)
    files = {"key-file": key.name, "socket": "munge.socket", "pid-file": "munged.pid", "seed-file": "munge.seed"}
    with contextlib.ExitStack() as daemons:

        def start(*command: str) -> None:
            log = daemons.enter_context((folder / f"{command[0]}.log").open("a"))
            daemon = daemons.enter_context(subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT))
            daemons.callback(daemon.terminate)

        start("munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        wait_until("munge to start", (folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in _NODES:
            start("slurmd", "-D", "-N", node)
        wait_until("the nodes to come up", lambda: set(ask("sinfo", "--noheader", "--format=%t").split()) == {"idle"})
        yield


def ask(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def job_field(job: str, name: str) -> str:
    return re.findall(rf"\b{name}=(\S*)", ask("scontrol", "show", "job", job))[0]


def wait_until(what: str, has_happened: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not has_happened():
        if time.monotonic() > deadline:
            raise SystemExit(f"waited {seconds} s in vain for {what}.")
        time.sleep(0.5)
