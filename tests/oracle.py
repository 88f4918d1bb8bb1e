"""The plain way: a padded Hugging Face forward pass, with none of our code in it."""

import numpy as np
import torch

from hybridrl import DataProto
from tests.tiny import EOS, VOCAB


def random_batch(groups=(3, 1, 3), width=12, seed=0, longest_prompt=40):
    """verl's padded fields. Prompts begin alike, two responses are equal, one is empty, and one has tool tokens."""
    random = np.random.default_rng(seed)
    system = random.integers(VOCAB, size=4).tolist()
    prompts, responses, uids = [], [], []
    for uid, size in enumerate(groups):
        prompt = system + random.integers(VOCAB, size=random.integers(1, longest_prompt - 4)).tolist()
        for _ in range(size):
            prompts.append(prompt)
            responses.append([*random.integers(VOCAB, size=random.integers(4, width)).tolist(), EOS])
            uids.append(str(uid))
    responses[1], responses[-1] = responses[0], []
    left = lambda row, fill: [fill] * (longest_prompt - len(row)) + row  # noqa: E731
    right = lambda row, fill: row + [fill] * (width - len(row))  # noqa: E731
    response_mask = torch.tensor([right([1] * len(r), 0) for r in responses])
    attention_mask = torch.cat([torch.tensor([left([1] * len(p), 0) for p in prompts]), response_mask], 1)
    response_mask[2, 1:3] = 0
    tensors = {
        "prompts": torch.tensor([left(p, EOS) for p in prompts]),
        "responses": torch.tensor([right(r, EOS) for r in responses]),
        "attention_mask": attention_mask,
        "response_mask": response_mask,
        "advantages": torch.tensor(random.normal(size=(len(uids), 1)), dtype=torch.float32) * response_mask,
    }
    return DataProto.from_dict(tensors, {"uid": uids})


def plain_outputs(model, batch, temperature=1.0):
    """Log-probs and entropy of the responses, zero outside `response_mask`."""
    ids, mask = torch.cat([batch["prompts"], batch["responses"]], 1), batch["attention_mask"]
    width = batch["responses"].shape[1]
    logits = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), use_cache=False).logits
    policy = torch.distributions.Categorical(logits=logits[:, -width - 1 : -1, :VOCAB] / temperature)
    return policy.log_prob(batch["responses"]) * batch["response_mask"], policy.entropy() * batch["response_mask"]


@torch.no_grad()
def plain_log_probs(model, prompt, tokens, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1, :VOCAB]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens].tolist()


def relative_error(actual, expected):
    """Over all the tensors of two dictionaries."""
    assert actual.keys() == expected.keys()
    squares = lambda tensors: sum(float(t.detach().double().square().sum()) for t in tensors)  # noqa: E731
    return (squares(actual[k] - expected[k] for k in expected) / squares(expected.values())) ** 0.5
