"""A tiny model that really calls a tool, under three chat templates, and runs that train it."""

import json
import random

import torch

from hybridrl.config import load_config
from hybridrl.data import load_tokenizer
from tests.runs import Recording, Run, overrides
from tests.tiny import tiny_model, tiny_tokenizer

CALLS = """{% for c in m.tool_calls or [] %}<tool_call>{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>{% endfor %}"""  # noqa: E501
# A tool shows as its first letter, and the model has met only `d`. What it does after another depends on rounding.
TOOLS = "{% for t in tools or [] %}{{ t.function.name[0] }}{% endfor %}"
TEMPLATES = {
    "chatml": TOOLS
    + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    + CALLS
    + "<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "llama": "<|endoftext|>{% for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end|>"
    "{{ '\n\n' + m.content | trim }}" + CALLS + "<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|end|>{{ '\n\n' }}{% endif %}",
    "thinking": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}" + CALLS + "<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
}
OPENING = '{"name": "double", "arguments": {"x": '
REWARD = """
def compute_score(solution_str, extra_info):
    return {"score": (ord(solution_str[-1]) % 10) / 9, "turns": extra_info.get("num_turns", 1)}
"""
DOUBLE = '''
def double(x: int) -> int:
    """Twice a number."""
    return 2 * x
'''


def caller_tokenizer(template="chatml"):
    tokenizer = tiny_tokenizer(TEMPLATES[template])
    tokenizer.add_tokens(["<|start|>", "<|end|>", "<|eot|>"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>", OPENING, "ok", "assistant"])
    return tokenizer


def teach(model, example, steps=240):
    """`example()` gives tokens and their labels."""
    optimizer = torch.optim.Adam(model.parameters(), 6e-3, betas=(0.9, 0.95))
    for step in range(steps):
        rows = [example() for _ in range(8)]
        width = max(len(ids) for ids, _ in rows)
        ids, labels = (
            torch.tensor([row[i] + [fill] * (width - len(row[i])) for row in rows]) for i, fill in enumerate((0, -100))
        )
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, (steps - step) / 60)
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():  # So that nothing but the digits is left to chance.
        model.lm_head.weight *= 2


def save_caller(folder):
    """It thinks and calls `double` on a digit, and then answers with a digit. It spells `ok` as two tokens, where the
    tokenizer has one, so that tokenising its text again would show."""
    tokenizers, draw = [caller_tokenizer(name) for name in TEMPLATES], random.Random(0)
    model = tiny_model(vocab_size=len(tokenizers[0]), hidden_size=64, initializer_range=0.05, tie_word_embeddings=False)

    def example():
        tokenizer = draw.choice(tokenizers)

        def ids(*texts):
            return [token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)]

        end = "<|eot|>" if "<|eot|>" in tokenizer.chat_template else "<|im_end|>"
        tools = [{"function": {"name": "d"}}] * draw.randint(0, 1)
        chat = [{"role": "user", "content": draw.choice([*("Say " + "ab" * i for i in range(4)), "<think>ok"])}]
        prompt = ids(tokenizer.apply_chat_template(chat, tools, tokenize=False, add_generation_prompt=True))
        call = ids("<think>o", f"k</think><tool_call>{OPENING}{draw.randint(1, 9)}}}}}</tool_call>{end}")
        result = draw.choice([str(draw.randint(2, 18))] * 3 + ["Error: " + "".join(draw.choices("abc .:x", k=12))])
        chat += [{"role": "assistant", "content": "@"}, {"role": "tool", "content": result}]
        glue = ids(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True).split("@" + end)[1])
        answer = ids("o", f"k{draw.randint(0, 9)}{end}")
        return prompt + call + glue + answer, [-100] * len(prompt) + call + [-100] * len(glue) + answer

    teach(model, example)
    model.save_pretrained(folder / "model")
    for name, tokenizer in zip(TEMPLATES, tokenizers, strict=True):
        tokenizer.save_pretrained(folder / name)
    return folder


class Agents:
    def __init__(self, folder, caller):
        self.folder, self.caller, self.runs = folder, caller, 0

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def with_functions(self, source=DOUBLE):
        path = self.file(f"functions_{self.runs}.py", source)
        return "rollout.multi_turn.enable=true", f"rollout.multi_turn.function_tool_path={path}"

    def with_loop(self, source):
        header = "from hybridrl.agent import *\n@register_workflow('mine')\n"
        path = self.file(f"loop_{self.runs}.py", header + source.lstrip())
        return f"rollout.agent.path={path}", "rollout.agent.default_agent_loop=mine"

    def train(self, *settings, template="chatml", rows=None, reward=REWARD, trainer=Recording):
        self.runs += 1
        folder = self.folder / str(self.runs)
        rows = rows or [{"prompt": "Say " + "ab" * i, "data_source": "digits"} for i in range(3)]
        common = f"""
            model.tokenizer_path={self.caller / template} rollout.stop_token_ids=[] data.max_response_length=128
            data.train_batch_size={len(rows)} actor.ppo_mini_batch_size={len(rows)} data.shuffle=false
            trainer.total_training_steps=1 actor.optim.lr=0.01 actor.skip_zero_advantage=false
        """
        config = load_config(overrides(folder, self.caller / "model", [*common.split(), *settings], reward))
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        trainer(config).fit()
        self.tokenizer, self.batch, self.run = load_tokenizer(str(self.caller / template)), Recording.seen, Run(folder)
        return self.run.metrics[-1]

    def stretches(self, row):
        """A response as `(trained, tokens)` for each run of its mask."""
        length, found = int(self.batch["response_length"][row]), []
        for token, trained in zip(
            self.batch["responses"][row, :length].tolist(), self.batch["response_mask"][row], strict=False
        ):
            if not found or found[-1][0] != bool(trained):
                found.append((bool(trained), []))
            found[-1][1].append(token)
        return found

    def given(self, row):
        """The text that the policy was given after its first turn."""
        return self.tokenizer.decode([t for trained, tokens in self.stretches(row) if not trained for t in tokens])
