"""A node dies in the middle of a run, and another joins. Run as a script, this file is that cluster and its driver."""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from hybridrl.trainer import PPOTrainer
from tests.oracle import relative_error
from tests.runs import Run, train

SETTINGS = ["trainer.total_training_steps=4", "trainer.save_freq=2"]


def test_a_run_outlives_a_node(tmp_path, tiny):
    with tempfile.TemporaryDirectory(prefix="nodes", ignore_cleanup_errors=True) as home:  # Short, for Ray's sockets.
        # Without this file, Ray's dashboard asks the cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": str(Path(__file__).parents[3]),
        }
        done = subprocess.run([sys.executable, __file__, tmp_path, tiny()], env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Restarting the workers (1 of 3)" in done.stderr and "resume   after step 2" in done.stdout
    actual, expected = Run(tmp_path), train(tmp_path / "alone", tiny(), *SETTINGS)
    assert actual.series("critic/score/mean") == expected.series("critic/score/mean")
    assert relative_error(actual.change(tiny()), expected.change(tiny())) < 1e-4


def main(folder, model):
    from ray.cluster_utils import Cluster

    cluster, node = Cluster(), {"node_ip_address": "127.0.0.1", "dashboard_agent_listen_port": 0}

    class Losing(PPOTrainer):
        def update_actor(self, batch):
            if self.global_step == 4 and doomed:
                cluster.remove_node(doomed.pop(), allow_graceful=False)
                cluster.add_node(**node, wait=False)
            return super().update_actor(batch)

    try:
        cluster.add_node(**node, include_dashboard=False)
        doomed = [cluster.add_node(**node)]
        layout = ["trainer.launcher=ray", "trainer.nnodes=2", "trainer.n_gpus_per_node=1"]
        train(Path(folder), model, *SETTINGS, *layout, f"trainer.ray_address={cluster.address}", trainer=Losing)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
