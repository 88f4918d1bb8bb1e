"""Real runs that must learn: the quick start, each kind of algorithm, each recipe. Prints the table of the docs.

python scripts/benchmarks/learning.py [NAME ...]
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from hybridrl.reward import default_compute_score

ROOT = Path(__file__).resolve().parents[2]
MAIN = "-m hybridrl.trainer.main_ppo"
SHORT = f"{MAIN} trainer.total_training_steps=10"
AGENT = "actor_rollout_ref.rollout.agent"


class Case(NamedTuple):
    command: str
    rise: float | None = 0.2  # None: by three standard errors, for a score that is not on a scale of 0 to 1.
    control: bool = False


CASES = {
    **{
        f"quickstart-{seed}": Case(f"{MAIN} algorithm.adv_estimator=grpo trainer.seed={seed}", 0.3)
        for seed in (1, 2, 3)
    },
    **{
        f"stale{bound}-{seed}": Case(f"{MAIN} trainer.max_staleness={bound} trainer.seed={seed}", 0.3)
        for bound in (1, 4)
        for seed in (1, 2, 3)
    },
    **{
        # It learns to answer briefly and then to compare, and each reaches stale samples some steps late.
        f"stale{bound}-longer-{seed}": Case(
            f"{MAIN} trainer.max_staleness={bound} trainer.seed={seed} trainer.total_training_steps=28", 0.3
        )
        for bound in (0, 1, 4)
        for seed in (1, 2, 3)
    },
    "negated": Case(
        f"{MAIN} custom_reward_function.path=scripts/benchmarks/learning.py custom_reward_function.name=negated",
        control=True,
    ),
    "ppo": Case(f"{SHORT} algorithm.adv_estimator=gae"),
    "rloo": Case(f"{SHORT} algorithm.adv_estimator=rloo"),
    "remax": Case(f"{SHORT} algorithm.adv_estimator=remax"),
    "reinforce++": Case(f"{SHORT} algorithm.algorithm_type=reinforce_plus_plus"),
    "grpo-lora": Case(f"{SHORT} actor_rollout_ref.model.lora_rank=16 actor_rollout_ref.actor.optim.lr=5e-4"),
    "grpo-qlora": Case(
        f"{SHORT} actor_rollout_ref.model.lora_rank=16 actor_rollout_ref.model.load_in_4bit=true"
        " actor_rollout_ref.actor.optim.lr=5e-4"
    ),
    "grpo-muon": Case(f"{SHORT} actor_rollout_ref.actor.optim.optimizer=Muon actor_rollout_ref.actor.optim.lr=1e-4"),
    "grpo-bf16-weights": Case(f"{SHORT} actor_rollout_ref.actor.fsdp_config.model_dtype=bf16"),
    "reasoning-gym": Case(
        f"{MAIN} {AGENT}.default_agent_loop=reasoning_gym {AGENT}.loop_args.reasoning_gym.env=chain_sum"
        f" {AGENT}.loop_args.reasoning_gym.env_kwargs={{max_terms:2,max_digits:2}}"
        " actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct algorithm.adv_estimator=grpo"
        " actor_rollout_ref.rollout.n=16 actor_rollout_ref.actor.optim.lr=2e-5 data.train_batch_size=8"
        " actor_rollout_ref.actor.ppo_mini_batch_size=8 data.max_response_length=5 trainer.total_training_steps=50"
        " trainer.test_freq=10"
    ),
    **{name: Case(f"recipe/{name}/main.py") for name in ("template", "dapo", "drgrpo", "sppo", "prime")},
    **{name: Case(f"recipe/{name}/main.py") for name in ("flowrl", "gvpo", "self_correct")},
    "python": Case("examples/python/grpo.py"),
    "python-jupyter": Case("scripts/benchmarks/in_kernel.py examples/python/grpo.py"),
    "reward-model": Case("examples/python/reward_model.py", rise=None),
    "distill": Case("recipe/distill/main.py", rise=None),
    "sentiment": Case("examples/sentiment/main.py"),
}


def negated(**arguments: Any) -> float:
    return -default_compute_score(**arguments)


def series(records: list[dict[str, float]], prefix: str, kind: str) -> list[float]:
    return [v for record in records for k, v in record.items() if k.startswith(prefix) and f"/reward/{kind}@" in k]


def run_case(name: str, case: Case) -> bool:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *case.command.split(), f"trainer.default_local_dir={folder}"]
        done = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        print(done.stdout, file=sys.stderr, flush=True)
        if done.returncode:
            print(f"| {name} | | | | | failed to run |", flush=True)
            return False
        records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    before, *_, after = (abs(score) if case.control else score for score in series(records, "val-core/", "mean"))
    first_error, *_, last_error = series(records, "val-aux/", "stderr")
    needed = case.rise or 3 * math.hypot(first_error, last_error)
    passed = after <= before if case.control else after - before >= needed
    verdict = ("" if passed else "MISSED: ") + ("no rise" if case.control else f"rise of {needed:.2f} or more")
    cells = (name, records[-1]["step"], f"{before:.2f}", f"{after:.2f}", f"{time.monotonic() - start:.0f}", verdict)
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"unset, all of: {' '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"no run is named {unknown.pop()}")
    print("| run | steps | before | after | seconds | check |\n|---|---|---|---|---|---|", flush=True)
    sys.exit([run_case(name, CASES[name]) for name in names].count(False))


if __name__ == "__main__":
    main()
