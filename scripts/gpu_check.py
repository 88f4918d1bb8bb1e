"""Check and time what only an accelerator can show, on a model with random weights. It needs no Ray and no download.

python scripts/gpu_check.py [--device cpu --small] [--only CHECK ...]

What is not installed is skipped. Run it in the environment of vLLM or SGLang to check that engine too.
"""

import argparse
import gc
import importlib.util
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from gpu_checks import decoding, kernels, megatron, training, two_devices
from gpu_checks.plain_grpo import PlainGRPO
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
CHECKS: tuple[str, ...] = (
    "gradients",
    "inference",
    "softmax",
    "waits",
    "recomputation",
    "packed_against_padded",
    "offload_in_bfloat16",
)
CHECKS += ("critic_and_lora", "sleep_and_wake", "two_processes", "update_speed", "throughput", "vllm", "sglang")
CHECKS += ("flash_and_liger", "megatron")
Shape = tuple[int, int]  # The tokens of a prompt and of a response.


class Skipped(Exception):
    pass


class Runner(Worker):
    @register(Dispatch.RANK_ZERO)
    def run(self, check: Callable[[torch.device], list[str]]) -> str:
        self.init_process_group()
        return "; ".join(check(self.device))


class Unsaved(PPOTrainer):
    def save(self, folder: Path) -> None:
        """The checks' checkpoints would fill a disk."""


class Watching(Unsaved):
    """Records how much of the device's memory the rollout gives back when it sleeps."""

    def annotate(self, batch: Any) -> Any:
        self.recorder.add({"freed_gib": (self.free() - self.free_when_awake) / 2**30})
        return super().annotate(batch)

    def step(self) -> Any:
        self.free_when_awake = self.free()
        return super().step()

    def free(self) -> int:
        if self.config.trainer.device == "cpu":
            return 0
        torch.accelerator.empty_cache()
        return torch.accelerator.get_memory_info()[0]


class Bench:
    def __init__(self, folder: Path, device: str, small: bool) -> None:
        self.folder, self.device, self.small, self.runs = folder, device, small, 0
        self.shape, self.length = (SMALL, 8) if small else (FULL, 256)
        (folder / "reward.py").write_text("def compute_score(solution_str):\n    return solution_str.count('7')\n")

    @cached_property
    def model(self) -> str:
        torch.manual_seed(0)
        config = Qwen2Config(**self.shape, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=0)
        with torch.device(self.device):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(self.folder / "model")
        words = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, unk_token="1"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(self.folder / "tokenizer")
        return str(self.folder / "model")

    def prompts(self, count: int, length: int) -> torch.Tensor:
        return torch.randint(1, 10, (count, length), generator=torch.Generator().manual_seed(0))

    def train(
        self, *settings: str, prompts: int = 4, steps: int = 2, shape: Shape | None = None, kind: type = Unsaved
    ) -> list[Any]:
        """Each step also compares the native rollout's log-probs and checksums with the trainer's."""
        self.runs += 1
        run, (prompt, response) = self.folder / f"run{self.runs}", shape or (self.length, self.length // 8 + 7)
        rows = (json.dumps({"prompt": " ".join(map(str, p))}) for p in self.prompts(prompts * steps, prompt).tolist())
        (self.folder / "rows.jsonl").write_text("\n".join(rows))
        common = f"""
            data.train_files={self.folder}/rows.jsonl data.train_batch_size={prompts}
            {ACTOR}.ppo_mini_batch_size={prompts} data.max_prompt_length={prompt}
            data.max_response_length={response} algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=8
            {MODEL}.path={self.model} {MODEL}.tokenizer_path={self.folder}/tokenizer
            custom_reward_function.path={self.folder}/reward.py reward.num_workers=1 trainer.launcher=inline
            trainer.device={self.device} trainer.total_training_steps={steps} trainer.default_local_dir={run}
            {ACTOR}.checkpoint.save_contents=[hf_model] critic.checkpoint.save_contents=[hf_model]
        """
        kind(load_config([*common.split(), *settings])).fit()
        gc.collect()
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
        last = self.train(*settings, kind=Watching)[-1]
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
        return "; ".join(two_devices.check(self.device, self.model, 16 if self.small else 2048))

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

    def gradients(self) -> str:
        return self._on_a_worker(training.gradients)

    def inference(self) -> str:
        return self._on_a_worker(training.inference)

    def softmax(self) -> str:
        return self._on_a_worker(training.softmax)

    def waits(self) -> str:
        return self._on_a_worker(training.waits)

    def recomputation(self) -> str:
        if self.small:
            raise Skipped("the model is too small to fill a GPU")
        return self._on_a_worker(partial(training.recomputation, path=self.model))

    def update_speed(self) -> str:
        return self._on_a_worker(partial(training.speed, path=self.model))

    def throughput(self) -> str:
        """Whole GRPO steps, after one of warm-up, beside plain transformers."""
        lines, prompts = [], 16
        for shape in ((self.length, self.length), (8 * self.length, self.length // 2)):
            every_token = f"{ROLLOUT}.ignore_eos=true", f"{ACTOR}.skip_zero_advantage=false"
            _, *steps = self.train(*every_token, prompts=prompts, steps=4, shape=shape)
            ours = {p: statistics.median(s[f"timing_s/{p}"] for s in steps) for p in ("step", "gen", "update_actor")}
            generation, update = PlainGRPO(self.model, self.device).step(self.prompts(prompts, shape[0]), 8, shape[1])
            lines.append(
                f"{prompts} x 8 of {shape[0]} + {shape[1]} tokens: {ours['step']:.2f} s a step (generation"
                f" {ours['gen']:.2f}, update {ours['update_actor']:.2f}), transformers {generation + update:.2f} s"
                f" ({generation:.2f}, {update:.2f}), {(generation + update) / ours['step']:.1f} x"
            )
            print(lines[-1], file=sys.stderr)
        return "; ".join(lines)

    def on_cuda(self, check: Callable[[], str]) -> str:
        if self.device != "cuda":
            raise Skipped("it needs CUDA")
        return check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="unset, the accelerator")
    parser.add_argument("--small", action="store_true", help="a tiny model")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="the names in the report")
    args = parser.parse_args()
    if (device := args.device or detect_device()) == "cpu" and not args.device:
        sys.exit("PyTorch finds no accelerator. To try the script itself, pass --device cpu --small.")
    report = []
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), device, args.small)
        checks: dict[str, Callable[[], str]] = {name: getattr(bench, name) for name in CHECKS}
        checks |= {name: partial(bench.on_cuda, check) for name, check in decoding.CHECKS.items()}
        if unknown := set(args.only or ()) - checks.keys():
            sys.exit(f"There is no check named {min(unknown)}. There are: {', '.join(checks)}.")
        for name in args.only or checks:
            start = time.monotonic()
            try:
                outcome = f"ok      {name}: {checks[name]()}"
            except Skipped as reason:
                outcome = f"skipped {name}: {reason}"
            except Exception as error:
                traceback.print_exc()
                outcome = f"FAILED  {name}: {error}"
            report.append(f"{outcome} [{time.monotonic() - start:.0f} s]")
            print(report[-1], file=sys.stderr)
            gc.collect()
    where = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"\ntorch {torch.__version__}, transformers {transformers.__version__}, on {where}", *report, sep="\n")
    sys.exit(any(line.startswith("FAILED") for line in report))


if __name__ == "__main__":
    main()
