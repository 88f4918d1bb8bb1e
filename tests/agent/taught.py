"""A tiny model that supervised rows teach to call a tool in its templates' own formats."""

import random
import re

from hybridrl.data import history_loss_mask
from tests.agent.caller import teach
from tests.agent.templates import add_tags
from tests.tiny import tiny_model, tiny_tokenizer

# Qwen3.5's format, for where TRL is not installed.
FUNCTIONS = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
<function={{ c.function.name }}>
{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>
{{ v if v is string else v | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
TOOLS = [
    {"type": "function", "function": {"name": "double", "description": "Twice a number.", "parameters": PARAMETERS}}
]


def chat(x, answer):
    call = {"type": "function", "function": {"name": "double", "arguments": {"x": x}}}
    return [
        {"role": "user", "content": "@"},
        {"role": "assistant", "content": "", "reasoning_content": "?", "tool_calls": [call]},
        {"role": "tool", "content": str(2 * x)},
        {"role": "assistant", "content": f"#{answer}", "reasoning_content": "!"},
    ]


def save_taught(folder, templates, **shape):
    """Each long stretch of a template's own words is one token, which keeps the chats short."""
    tokenizer = tiny_tokenizer()
    for source in templates.values():
        add_tags(tokenizer, source)
    tags, words = "|".join(map(re.escape, tokenizer.get_added_vocab())), set()
    for source in templates.values():
        shown = chat(1, 1)
        shown[1]["thinking"] = shown[3]["thinking"] = "?"
        text = tokenizer.apply_chat_template(shown, TOOLS, chat_template=source, tokenize=False)
        before, after = text.split("@")
        words |= {*re.split(tags, before), *re.split(rf"{tags}|[\d?!#]", after)}
    tokenizer.add_tokens(sorted(word for word in words if len(word.strip()) > 3))
    rows, draw = [], random.Random(0)
    for source in templates.values():
        chats = [chat(x, draw.randint(0, 9)) for x in range(1, 10) for _ in range(3)]
        ids, attended, mask = history_loss_mask("sft", chats, tokenizer, tools=TOOLS, chat_template=source)
        rows += [
            (i[a].tolist(), i.masked_fill(~m, -100)[a].tolist()) for i, a, m in zip(ids, attended, mask, strict=True)
        ]
    shape = dict(vocab_size=len(tokenizer), hidden_size=64, initializer_range=0.05, tie_word_embeddings=False) | shape
    model = tiny_model(eos_token_id=0, **shape)
    teach(model, lambda: draw.choice(rows), 200)
    model.save_pretrained(folder / "model")
    tokenizer.eos_token = "<|endoftext|>"  # No turn ends in it.
    for name, source in templates.items():
        tokenizer.chat_template = source
        tokenizer.save_pretrained(folder / name)
    return folder


def assert_whole_episodes(agents, metrics):
    """In each, the model thought, made a call that was run, got its result, and answered."""
    for row, messages in enumerate(agents.batch["messages"]):
        _, call, result, answer = messages
        [function] = (made["function"] for made in call["tool_calls"])
        assert (call["reasoning_content"], call["content"], function["name"]) == ("?", "", "double")
        assert result["content"] == str(2 * function["arguments"]["x"]) and result["content"] in agents.given(row)
        assert answer["reasoning_content"] == "!" and re.fullmatch(r"#\d", answer["content"])
        assert [trained for trained, _ in agents.stretches(row)] == [True, False, True]
    assert metrics["agent/tool_errors/mean"] == metrics["response_length/clip_ratio"] == 0
    assert metrics["training/rollout_log_prob_gap"] < 1e-3 and metrics["actor/grad_norm"] > 0
