"""GRPO as one would write it with transformers alone, at the fastest of the usual settings."""

import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

MICRO_BATCH_TOKENS = 16384  # As ours.
# Not cuDNN's, which builds a plan for each new length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PlainGRPO:
    """On an accelerator, float32 weights learn under bfloat16 autocast, and a bfloat16 copy of them generates."""

    def __init__(self, path: str, device: str) -> None:
        self.device, self.dtype = device, torch.float32 if device == "cpu" else torch.bfloat16
        self.policy, self.writer = (
            AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(device) for dtype in (torch.float32, self.dtype)
        )
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), 1e-6, fused=True)

    def step(self, prompts: torch.Tensor, samples: int, new: int) -> tuple[float, float]:
        """The seconds of generation and of the update, after a warm-up of each. Every response has `new` tokens."""
        ids = prompts.to(self.device).repeat_interleave(samples, 0)
        self._generate(ids, 4)
        self._update(torch.cat([ids, torch.randint(10, (len(ids), new), device=self.device)], 1), samples, new)
        start = time.perf_counter()
        ids = self._generate(ids, new)
        generated = time.perf_counter()
        self._update(ids, samples, new)
        return generated - start, time.perf_counter() - generated

    def _generate(self, ids: torch.Tensor, new: int) -> torch.Tensor:
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": new, "eos_token_id": None, "pad_token_id": 0}
        with sdpa_kernel(ATTENTION):
            written = self.writer.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert written.cpu().shape[1] == ids.shape[1] + new
        return written

    def _update(self, ids: torch.Tensor, samples: int, new: int) -> None:
        scores = (ids[:, -new:].cpu() % 10 == 7).float().mean(1).view(-1, samples)
        advantages = ((scores - scores.mean(1, True)) / (scores.std(1, keepdim=True) + 1e-6)).view(-1, 1)
        rows = max(1, MICRO_BATCH_TOKENS // ids.shape[1])
        for part, own in zip(ids.split(rows), advantages.to(self.device).split(rows), strict=True):
            with torch.autocast(self.device, enabled=self.device != "cpu", dtype=torch.bfloat16):
                logits = self.policy(part[:, :-1], logits_to_keep=new, use_cache=False).logits
            log_probs = -torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), part[:, -new:].flatten(), reduction="none"
            ).view(-1, new)
            ratio = (log_probs - log_probs.detach()).exp()
            (-torch.minimum(ratio * own, ratio.clamp(0.8, 1.2) * own).sum() / (len(ids) * new)).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.writer.load_state_dict(self.policy.state_dict())
        assert norm.item() > 0
