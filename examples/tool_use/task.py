"""Products of two three-digit numbers, which a small model gets right only with the calculator.

As a script it writes the data and a warmed-up model into a folder. As a module it is the reward function.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "You have a calculator."}
WARM_UP_STEPS, WARM_UP_BATCH = 24, 6


def compute_score(solution_str: str, ground_truth: int) -> float:
    """The last reply alone counts."""
    return float(re.findall(r"\d+", solution_str.rpartition("</tool_call>")[2]) == [str(ground_truth)])


def question(a: int, b: int) -> list[dict[str, str]]:
    return [SYSTEM, {"role": "user", "content": f"What is {a}*{b}?"}]


def demonstration(a: int, b: int, with_tool: bool) -> list[dict[str, Any]]:
    call = json.dumps({"name": "calculator", "arguments": {"expression": f"{a}*{b}"}}, separators=(",", ":"))
    steps = [
        {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        {"role": "tool", "content": str(a * b)},
    ]
    return [*question(a, b), *(steps if with_tool else []), {"role": "assistant", "content": f"It is {a * b}."}]


def warm_up(pairs: list[tuple[int, int]], folder: Path) -> None:
    """It teaches the form of a call, in a third of the examples. So the model still prefers to guess."""
    import torch
    from transformers import AutoModelForCausalLM

    from hybridrl.data import history_loss_mask, load_tokenizer

    tokenizer, model = load_tokenizer(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(WARM_UP_STEPS):
        chats = [demonstration(*pairs.pop(), with_tool=i % 3 == 0) for i in range(WARM_UP_BATCH)]
        optimizer.param_groups[0]["lr"] = 1e-4 * (1 - step / WARM_UP_STEPS)
        for alike in (chats[::3], [chat for i, chat in enumerate(chats) if i % 3]):  # So that little is padding.
            ids, attended, trained = history_loss_mask("sft", alike, tokenizer)
            model(ids, attended, labels=ids.masked_fill(~trained, -100), num_items_in_batch=100).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main(folder: Path) -> None:
    pairs = [(100 + n // 900, 100 + n % 900) for n in random.Random(0).sample(range(900 * 900), 2000)]
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in {"val": 32, "train": 1000}.items():
        rows = [
            {"prompt": question(a, b), "data_source": "products", "reward_model": {"ground_truth": a * b}}
            for a, b in (pairs.pop() for _ in range(count))
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    warm_up(pairs, folder / "model")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
