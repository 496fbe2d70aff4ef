"""A SLURM cluster of two nodes on this machine's loopback, with all its state in one folder."""

import getpass
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.projects import call
from tests.toy_project import until

PROGRAMS = "munged", "slurmctld", "slurmd", "srun", "sbatch"
NODES = "127.0.0.1", "127.0.0.2"  # named by address, so that the names resolve
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={nodes[0]} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName={nodes[1]} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def cluster(folder):
    """Start the daemons, and give the variables that lead SLURM's commands to them."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [server.getsockname()[1] for server in servers]
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    text = CONFIGURATION.format(folder=folder, ports=ports, nodes=NODES, **names)
    (folder / "slurm.conf").write_text(text)
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}

    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            options = {"env": os.environ | variables, "stdout": log, "stderr": log}
            stack.callback(stack.enter_context(subprocess.Popen(command, **options)).terminate)

        start(
            "munged",
            "--foreground",
            "--force",
            *(f"--{n}={folder / it}" for n, it in files.items()),
        )
        until((folder / "munge").exists)
        start("slurmctld", "-D", "-c")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        states = "sinfo", "--noheader", "--Node", "--format=%t"
        until(lambda: call(*states, env=variables, status=None).stdout.split() == ["idle"] * 2)
        try:
            yield variables
        finally:
            call("scancel", "--me", env=variables)
            until(lambda: not call("squeue", "--noheader", env=variables).stdout)
