"""Whole runs that are the same for every server engine. Subclass `EngineRuns`, and set `backend` and `shape`.

Each sync compares the checksums of what every engine worker received with the trainer's, and each step compares the
engine's log-probs with the trainer's to 0.002. So a run that ends with changed weights has proved its syncs.
"""

import contextlib
import os
import signal
from typing import ClassVar

import pytest

from hybridrl.config.sections.rollout import RolloutConfig
from hybridrl.engine.hf.model import distinct_weights
from hybridrl.errors import HybridRLError
from hybridrl.single_controller import RayResourcePool, Worker, WorkerGroup, register
from hybridrl.trainer import PPOTrainer
from tests.agent.caller import Agents
from tests.agent.taught import FUNCTIONS, assert_whole_episodes, save_taught
from tests.models.kinds import Plain
from tests.models.test_runs import data_for
from tests.oracle import relative_error
from tests.replay import load
from tests.rollout.contract import make_rollout
from tests.runs import on_pool, train

LOSS = "distillation.distillation_loss"
TWO_TURNS = """
from hybridrl.agent import AgentLoop, register_agent_loop

@register_agent_loop("twice")
class Twice(AgentLoop):
    async def run(self, task):
        reply = await self.policy.chat(task.raw_prompt, max_tokens=4)
        await self.policy.chat([*task.raw_prompt, reply.message, {"role": "user", "content": "More"}], max_tokens=4)
"""


class Saboteur(Worker):
    @register("rank_zero")
    def signal_servers(self, number):
        """To the process group of each server that this worker started."""
        import psutil

        for child in psutil.Process().children():
            if child.status() != psutil.STATUS_ZOMBIE and os.getpgid(child.pid) == child.pid:
                os.killpg(child.pid, number)


class EngineRuns:
    backend: str
    shape: ClassVar[dict] = {}
    settings: ClassVar[tuple] = ()

    @pytest.fixture
    def go(self, tmp_path, tiny, ray_pool):
        """A run on two FSDP2 ranks. Their pool is its own, since the servers end with it."""

        def go(*settings, trainer=PPOTrainer, family="llama", compared=2, **shape):
            model = tiny(family, **self.shape, **shape)
            common = f"rollout.name={self.backend}", "trainer.launcher=ray", "trainer.n_gpus_per_node=2"
            small = "rollout.sync.bucket_mb=0.02", "rollout.timeout=300", "actor.optim.lr=0.2"
            with RayResourcePool([2]) as pool:
                run = train(tmp_path, model, *common, *small, *self.settings, *settings, trainer=on_pool(pool, trainer))
            assert len(run.series("training/rollout_log_prob_gap")) >= compared
            assert max(change.abs().max() for change in run.change(model).values()) > 1e-3
            return run

        return go

    def test_a_served_teacher_teaches_as_the_same_model_in_the_run(self, tmp_path, tiny):
        student, teacher = tiny("llama", **self.shape), tiny("llama", seed=3, **self.shape)
        config = RolloutConfig(name=self.backend, kv_cache_mb=32, timeout=300)
        with contextlib.closing(make_rollout(self.backend, teacher, config)) as server:
            server.load_weights(distinct_weights(load(teacher)), 0)
            served = f"url={server.connection.url}", f"engine={self.backend}", "api_key_env=TEACHERS_KEY"

            def distil(name, mode, keys, *more):
                common = f"""
                    distillation.enabled=true {LOSS}.loss_mode={mode} {LOSS}.topk=5 {LOSS}.use_task_rewards=false
                    trainer.env_vars.TEACHERS_KEY={server.connection.key}
                """
                words = [f"distillation.teacher_models.teacher_model.{key}" for key in keys]
                return train(tmp_path / f"{name}-{mode}", student, *common.split(), *words, *more)

            for mode in ("k3", "forward_kl_topk"):
                expected = distil("loaded", mode, [f"model_path={teacher}"])
                assert relative_error(distil("served", mode, served).change(student), expected.change(student)) < 5e-3
            longer = "trainer.total_training_steps=24", "actor.optim.optimizer=AdamW", "actor.optim.lr=3e-3"
            kl = distil("longer", "k1", served, f"{LOSS}.use_policy_gradient=true", *longer).series("distillation/kl")
            assert sum(kl[-4:]) < 0.9 * sum(kl[:4])

    def test_one_replica_of_tensor_parallel_size_2(self, go):
        go("rollout.tensor_model_parallel_size=2")

    def test_adapters_on_experts_reach_it_merged(self, go):
        go(
            "model.lora_rank=2",
            "rollout.tensor_model_parallel_size=1",
            "actor.optim.lr=2",
            family="qwen3_moe",
            moe_intermediate_size=32,
        )

    def test_a_hybrid_trains_on_images_with_lora(self, tmp_path):
        model = Plain("qwen3_5", tmp_path / "model")
        settings = f"rollout.name={self.backend}", *self.settings, "model.lora_rank=2", "actor.optim.lr=0.5"
        run = train(tmp_path, model.path, *data_for(model, tmp_path), *settings)
        assert len(run.series("training/rollout_log_prob_gap")) == 2

    @pytest.mark.slow
    def test_a_model_completes_tool_episodes_in_its_own_format(self, tmp_path):
        agents = Agents(tmp_path, save_taught(tmp_path, {"functions": FUNCTIONS}, **self.shape))
        engine = f"rollout.name={self.backend}", "rollout.timeout=300", *self.settings
        metrics = agents.train(*agents.with_functions(), *engine, template="functions", rows=[{"prompt": "@"}] * 2)
        assert_whole_episodes(agents, metrics)

    def test_agents_play_on_while_the_weights_change(self, go, tmp_path):
        (tmp_path / "loop.py").write_text(TWO_TURNS)
        agent = f"rollout.agent.path={tmp_path}/loop.py", "rollout.agent.default_agent_loop=twice"
        overlap = "trainer.max_staleness=2", "trainer.total_training_steps=5", "rollout.enable_resource_pool=true"
        run = go(*agent, *overlap, "data.max_response_length=64", "rollout.over_sample_rate=0.2", compared=1)
        assert run.series("agent/turns/mean") == [2] * 5 and run.series("agent/failed") == [0] * 5
        assert max(run.series("staleness/max")) == 2

    @pytest.mark.slow
    def test_two_replicas_under_lora(self, go):
        go("model.lora_rank=8", "actor.optim.lr=1")

    @pytest.mark.slow
    def test_a_replica_on_its_own_pool_is_killed_and_replaced(self, go, caplog):
        class Killing(PPOTrainer):
            def step(self):
                if self.global_step == 2:
                    WorkerGroup(self.resharding.rollouts.pool, Saboteur).signal_servers(signal.SIGKILL)
                return super().step()

        go("rollout.enable_resource_pool=true", trainer=Killing)
        assert f"The {self.backend} server at" in caplog.text and "was killed by SIGKILL" in caplog.text

    @pytest.mark.slow
    def test_a_server_by_url_and_then_one_that_hangs(self, go, tiny, tmp_path):
        model, config = tiny("llama", **self.shape), RolloutConfig(name=self.backend, timeout=300)
        server = make_rollout(self.backend, model, config)

        class Freezing(PPOTrainer):
            def step(self):
                os.killpg(server.connection.process.pid, signal.SIGSTOP)
                return super().step()

        try:
            url = f"rollout.urls=['{server.connection.url}']"
            go(url)
            settings = f"rollout.name={self.backend}", url, "rollout.timeout=8", "trainer.max_restarts=0"
            with pytest.raises(
                HybridRLError, match=f"The {self.backend} server at .* hangs: it answered nothing for 8 s"
            ):
                train(tmp_path / "frozen", model, *settings, trainer=Freezing)
        finally:
            server.close()
