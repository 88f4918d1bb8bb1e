import pytest
import torch

from hybridrl.algorithms import ActorLoss, ActorLossConfig, agg_loss, get_policy_loss_fn
from hybridrl.data import history_loss_mask, token_loss_mask
from tests.agent.caller import caller_tokenizer

ATTENTION = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
HISTORY = [
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "<think>hm</think>One", "tool_calls": [CALL]},
    {"role": "tool", "content": "Two"},
    {"role": "assistant", "content": ""},
    {"role": "user", "content": "Two"},
    {"role": "assistant", "content": "<think>so</think>Two"},
]


def test_strategies_on_tokens():
    assert token_loss_mask("generic", ATTENTION).dtype == torch.bool
    assert token_loss_mask("generic", ATTENTION).tolist() == ATTENTION.tolist()
    assert token_loss_mask("SFT", ATTENTION, prompt_lengths=[2, 1]).tolist() == [[0, 0, 0, 1, 1], [0, 1, 1, 0, 0]]
    assistant = torch.tensor([[1, 0, 1, 0, 1]] * 2)
    assert token_loss_mask("rlhf", ATTENTION, assistant_mask=assistant).tolist() == [[0, 0, 1, 0, 1], [1, 0, 1, 0, 0]]
    with pytest.raises(ValueError, match=r"Either pass assistant_mask, or give the chat history"):
        token_loss_mask("rlhf", ATTENTION)


@pytest.mark.parametrize("strategy", ["sft", "rlhf"])
@pytest.mark.parametrize(
    ("template", "end"), [("chatml", "<|im_end|>"), ("llama", "<|eot|>"), ("thinking", "<|im_end|>")]
)
def test_on_history_the_assistants_tokens_are_found_without_generation_markers(strategy, template, end):
    tokenizer = caller_tokenizer(template)
    ids, attended, mask = history_loss_mask(strategy, [HISTORY, HISTORY[:1]], tokenizer)
    keeping = caller_tokenizer(template.replace("thinking", "chatml"))  # That one would drop the first thought.
    assert ids[0].tolist() == keeping.apply_chat_template(HISTORY, return_dict=False)
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    assert tokenizer.decode(ids[mask]) == f"<think>hm</think>One{call}{end}{end}<think>so</think>Two{end}"
    assert mask.shape == ids.shape and mask.dtype == torch.bool and not attended[1].all()
    assert history_loss_mask("generic", [HISTORY, HISTORY[:1]], tokenizer).loss_mask.equal(attended)


def test_a_template_with_markers_and_its_twin_without_give_the_same_mask():
    body = "{{ m.content }}<|im_end|>"
    form = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}@{% else %}"
        + body
        + "{% endif %} {% endfor %}"
    )
    templates = form.replace("@", body), form.replace("@", "{% generation %}" + body + "{% endgeneration %}")
    plain, marked = (
        history_loss_mask("sft", [HISTORY[4:] * 2], caller_tokenizer(), chat_template=t) for t in templates
    )
    assert plain.loss_mask.equal(marked.loss_mask) and plain.loss_mask.any()


def test_advantages_may_be_per_trajectory_and_the_loss_unreduced():
    new, old = torch.randn(2, 2, 5, generator=torch.Generator().manual_seed(0)) / 9
    per_row, config = torch.tensor([1.0, -2.0]), ActorLossConfig()
    losses = [
        ActorLoss(config)(
            {"log_probs": new}, {"response_mask": ATTENTION, "old_log_probs": old, "advantages": given}, {}
        )[0]
        for given in (per_row, per_row[:, None], per_row[:, None].expand(2, 5))
    ]
    each, _ = get_policy_loss_fn("vanilla")(old, new, per_row[:, None].expand(2, 5), ATTENTION, "none", config)
    assert each.shape == (2, 5) and not each[ATTENTION == 0].any()
    assert [float(loss) for loss in losses] == pytest.approx([float(agg_loss(each, ATTENTION, "token-mean"))] * 3)
