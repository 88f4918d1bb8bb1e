"""Check and time what only an accelerator can show, on a model with random weights. It needs no Ray and no download.

python scripts/gpu_check.py [--device cpu --small] [--only CHECK ...]

What is not installed is skipped. Run it in the environment of vLLM or SGLang to check that engine too.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gpu_checks import kernels, megatron, two_devices
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from hybridrl.config import load_config
from hybridrl.engine.device import detect_device
from hybridrl.single_controller import Dispatch, InlineResourcePool, InlineWorkerGroup, Worker, register
from hybridrl.trainer import PPOTrainer

# Qwen2.5-0.5B's shape, and one for trying this script itself.
FULL = dict(vocab_size=151936, hidden_size=896, intermediate_size=4864, num_hidden_layers=24, num_attention_heads=14)
SMALL = dict(vocab_size=512, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))


class Skipped(Exception):
    pass


class Runner(Worker):
    @register(Dispatch.RANK_ZERO)
    def run(self, check: Callable[[torch.device], list[str]]) -> str:
        self.init_process_group()
        return "; ".join(check(self.device))


class Watching(PPOTrainer):
    """Records how much of the device's memory the rollout gives back when it sleeps."""

    def annotate(self, batch: Any) -> Any:
        self.recorder.add({"freed_gib": (self.free() - self.free_when_awake) / 2**30})
        return super().annotate(batch)

    def step(self) -> Any:
        self.free_when_awake = self.free()
        return super().step()

    def save(self, folder: Path) -> None:
        """The checks' checkpoints would fill a disk."""

    def free(self) -> int:
        if self.config.trainer.device == "cpu":
            return 0
        torch.accelerator.empty_cache()
        return torch.accelerator.get_memory_info()[0]


def compute_score(solution_str: str) -> float:
    return solution_str.count("7") / max(1, len(solution_str))


class Bench:
    def __init__(self, folder: Path, device: str, small: bool) -> None:
        self.folder, self.device, self.small, self.runs = folder, device, small, 0
        shape, self.length = (SMALL, 8) if small else (FULL, 256)
        torch.manual_seed(0)
        config = Qwen2Config(**shape, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        words = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, unk_token="1"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(folder / "tokenizer")
        prompts = torch.randint(1, 10, (64, self.length)).tolist()
        (folder / "rows.jsonl").write_text(
            "".join(json.dumps({"prompt": " ".join(map(str, p))}) + "\n" for p in prompts)
        )

    def train(self, *settings: str, prompts: int = 4, steps: int = 2) -> list[dict[str, Any]]:
        """Each step also compares the native rollout's log-probs and checksums with the trainer's."""
        self.runs += 1
        run = self.folder / f"run{self.runs}"
        common = f"""
            data.train_files={self.folder}/rows.jsonl data.train_batch_size={prompts}
            {ACTOR}.ppo_mini_batch_size={prompts}
            data.max_response_length={self.length} algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=8
            {MODEL}.path={self.folder}/model {MODEL}.tokenizer_path={self.folder}/tokenizer
            custom_reward_function.path={Path(__file__).resolve()} reward.num_workers=1 trainer.launcher=inline
            trainer.device={self.device} trainer.total_training_steps={steps} trainer.default_local_dir={run}
            {ACTOR}.checkpoint.save_contents=[hf_model] critic.checkpoint.save_contents=[hf_model]
        """
        Watching(load_config([*common.split(), *settings])).fit()
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    def same_gradient(self, common: list[str], changed: list[str], tolerance: float) -> str:
        a, b = (self.train(*common, *more)[0]["actor/grad_norm"] for more in ([], changed))
        assert abs(a - b) <= tolerance * b, f"gradient norms {a} and {b}"
        return f"gradient norms {a:.6g} and {b:.6g}"

    def packed_against_padded(self) -> str:
        plain = [f"{MODEL}.use_remove_padding=false", f"{MODEL}.use_fused_kernels=false"]
        return self.same_gradient([f"{MODEL}.compute_dtype=float32"], plain, 1e-3)

    def offload_in_bfloat16(self) -> str:
        offload = [f"{ACTOR}.fsdp_config.{kind}_offload=true" for kind in ("param", "optimizer")]
        common = [f"{MODEL}.compute_dtype=bfloat16", f"{ACTOR}.use_kl_loss=true"]
        return self.same_gradient(common, offload, 0.02)

    def critic_and_lora(self) -> str:
        last = self.train("algorithm.adv_estimator=gae", f"{MODEL}.lora_rank=8")[-1]
        assert last["critic/updates"] == last["actor/updates"] == 1, last
        return f"log-prob gap {last['training/rollout_log_prob_gap']:.2g}"

    def sleep_and_wake(self, *settings: str) -> str:
        last = self.train(*settings)[-1]
        assert self.device == "cpu" or last["freed_gib"] > 0.5, f"sleep freed only {last['freed_gib']:.2f} GiB"
        phases = ", ".join(f"{p} {last[f'timing_s/{p}']:.2f} s" for p in ("gen", "update_weights"))
        return f"sleep frees {last['freed_gib']:.1f} GiB; {phases}; gap {last['training/rollout_log_prob_gap']:.2g}"

    def _engine(self, name: str) -> str:
        """Colocated, so its weights come by CUDA IPC while it sleeps."""
        if not importlib.util.find_spec(name):
            raise Skipped(f"{name} is not installed")
        common = f"{ROLLOUT}.name={name}", f"{ROLLOUT}.enforce_eager=true", f"{ROLLOUT}.timeout=200"
        variants = {"plain": (), "LoRA": (f"{MODEL}.lora_rank=8",), "FP8": (f"{ROLLOUT}.quantization=fp8",)}
        return " | ".join(f"{kind}: {self.sleep_and_wake(*common, *more)}" for kind, more in variants.items())

    def vllm(self) -> str:
        return self._engine("vllm")

    def sglang(self) -> str:
        return self._engine("sglang")

    def two_processes(self) -> str:
        return "; ".join(two_devices.check(self.device, str(self.folder / "model"), 16 if self.small else 2048))

    def _on_a_worker(self, check: Callable[[torch.device], list[str]]) -> str:
        if self.device == "cpu":
            raise Skipped("its kernels need a GPU")
        with InlineResourcePool(1, self.device) as pool:
            return InlineWorkerGroup(pool, Runner).run(check)

    def flash_and_liger(self) -> str:
        return self._on_a_worker(kernels.check)

    def megatron(self) -> str:
        if not importlib.util.find_spec("megatron"):
            raise Skipped("megatron-core is not installed")
        return self._on_a_worker(megatron.check)

    def throughput(self) -> str:
        last = self.train(prompts=16, steps=3)[-1]
        phases = ", ".join(f"{p} {last[f'timing_s/{p}']:.2f} s" for p in ("gen", "update_actor", "update_weights"))
        rate = 128 * last["response_length/mean"] / last["timing_s/step"]
        return f"{rate:.0f} response tokens/s ({phases}); log-prob gap {last['training/rollout_log_prob_gap']:.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="unset, the accelerator")
    parser.add_argument("--small", action="store_true", help="a tiny model")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="the names in the report")
    args = parser.parse_args()
    if (device := args.device or detect_device()) == "cpu" and not args.device:
        sys.exit("PyTorch finds no accelerator. To try the script itself, pass --device cpu --small.")
    report = []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), device, args.small)
        checks: list[Callable[[], str]] = [
            bench.packed_against_padded,
            bench.offload_in_bfloat16,
            bench.critic_and_lora,
            bench.sleep_and_wake,
            bench.two_processes,
            bench.throughput,
            bench.vllm,
            bench.sglang,
            bench.flash_and_liger,
            bench.megatron,
        ]
        if unknown := set(args.only or ()) - {check.__name__ for check in checks}:
            sys.exit(f"There is no check named {min(unknown)}.")
        for check in (check for check in checks if not args.only or check.__name__ in args.only):
            start = time.monotonic()
            try:
                outcome = f"ok      {check.__name__}: {check()}"
            except Skipped as reason:
                outcome = f"skipped {check.__name__}: {reason}"
            except Exception as error:
                traceback.print_exc()
                outcome = f"FAILED  {check.__name__}: {error}"
            report.append(f"{outcome} [{time.monotonic() - start:.0f} s]")
    print(f"\ntorch {torch.__version__} on {device}", *report, sep="\n")
    sys.exit(any(line.startswith("FAILED") for line in report))


if __name__ == "__main__":
    main()
