"""A task of a SLURM job step, in the terms of torchrun."""

import re
from collections.abc import Mapping

FIRST_PORT, PORTS = 15_000, 15_000  # below those that the system hands out


def rank_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Translate a step's variables. A batch script has only its job's, and is no rank."""
    if (tasks := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return {}
    slurm = {n.removeprefix("SLURM_"): it for n, it in environment.items() if n[:6] == "SLURM_"}
    by_node = _tasks_by_node(slurm.get("STEP_TASKS_PER_NODE", str(tasks)))
    address = _first_host(slurm["STEP_NODELIST"]) if len(by_node) > 1 else "127.0.0.1"
    job, step, node = (int(slurm.get(name, 0)) for name in ("JOB_ID", "STEP_ID", "NODEID"))
    return {
        "RANK": slurm["PROCID"],
        "LOCAL_RANK": slurm["LOCALID"],
        "WORLD_SIZE": str(tasks),
        "LOCAL_WORLD_SIZE": str(by_node[node]),
        "MASTER_ADDR": environment.get("MASTER_ADDR", address),
        "MASTER_PORT": environment.get("MASTER_PORT", str(FIRST_PORT + (101 * job + step) % PORTS)),
    }


def _tasks_by_node(counts: str) -> list[int]:
    """Expand `4(x2),1` to [4, 4, 1]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def _first_host(nodes: str) -> str:
    """Take gpu07 from `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
