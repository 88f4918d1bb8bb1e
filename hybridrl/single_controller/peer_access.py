"""Whether a node's GPUs can read each other's memory. Where they cannot, NCCL's direct routes hang or fail."""

import os
import subprocess
import sys
from collections.abc import Iterable

_PROBE = (
    "import itertools, torch; pairs = itertools.permutations(range(torch.cuda.device_count()), 2); "
    "print(all(torch.cuda.can_device_access_peer(*pair) for pair in pairs))"
)


def has_peer_access() -> bool:
    """Asked in a new process, since a worker sees only its own GPU. A probe that fails changes nothing."""
    env = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
    answer = subprocess.run([sys.executable, "-c", _PROBE], env=env, capture_output=True, text=True)
    return answer.stdout.split()[-1:] != ["False"]


def nccl_switches(nodes: Iterable[bool]) -> dict[str, str]:
    """For all ranks, given each node's answer."""
    return {} if all(nodes) else {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
