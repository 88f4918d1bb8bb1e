"""Recurrences and convolutions over a prefix tree, against a loop over each sequence alone."""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hybridrl.engine.hf import optional_kernels
from hybridrl.engine.kernels import cpu_attention, cpu_recurrence
from hybridrl.engine.packing import pack
from hybridrl.engine.tree.recurrence import Convolution, Scan, TreeRecurrence
from hybridrl.single_controller import WorkerGroup
from tests import conformance
from tests.conformance import Trial
from tests.engine.ranks import Ranks
from tests.engine.test_kernels import varlen
from tests.families import save_family

sequence_lists = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=7), min_size=1, max_size=8)


@pytest.fixture
def one_rank(inline_pool):
    WorkerGroup(inline_pool, Ranks)


def loop(delta, inputs, state=None):
    """`inputs` are `(sequences, time, heads, ...)`."""
    q, k, v, decay, rate = inputs
    if delta:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q / q.shape[-1] ** 0.5
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, outputs = 0 if state is None else state, []
    for t in range(v.shape[1]):
        state = state * decay[:, t].exp().reshape(*v[:, t].shape[:2], -1, 1)
        written = (v[:, t] - delta * (state * k[:, t, ..., None]).sum(-2)) * rate[:, t, :, None]
        state = state + k[:, t, ..., None] * written[:, :, None]
        outputs.append((state * q[:, t, ..., None]).sum(-2))
    return torch.stack(outputs, 1), state


def compare(stream, inputs, out, alone):
    expected = torch.zeros_like(out)
    for path in stream.paths:
        expected[path] = alone(path)
    pull = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    ours, theirs = ((x, *torch.autograd.grad(x, inputs, pull)) for x in (out, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)


@given(
    sequence_lists,
    st.booleans(),
    st.booleans(),
    st.booleans(),
    st.tuples(*[st.integers(2, 35)] * 2),
    st.sampled_from([1, 9]),
)
def test_a_recurrence_forks_its_state_and_sums_the_branches_gradients(sequences, in_c, delta, by_key, sizes, stretch):
    stream, random = pack([np.repeat(s, stretch) for s in sequences]), torch.Generator().manual_seed(0)
    shapes = (1, sizes[0]), (1, sizes[0]), (2, sizes[1]), (2, sizes[0]) if by_key else (2,), (2,)
    q, k, v, decay, rate = (torch.randn(len(stream.tokens), *shape, generator=random) for shape in shapes)
    inputs = tuple(x.requires_grad_() for x in (q, k, v, -decay.abs() / 4, rate.sigmoid()))
    rule = lambda inputs, _, states: loop(delta, inputs, states)  # noqa: E731
    tree = TreeRecurrence(stream, keeps_states=True)
    assert cpu_recurrence.serves(k, v), "the tests need a C compiler"
    with patch.object(cpu_recurrence, "serves", return_value=in_c):
        out = tree.scan(Scan(inputs, delta, rule, rule))
    alone = lambda path: loop(delta, [x[path][None] for x in inputs])  # noqa: E731
    torch.testing.assert_close(tree.states[0], torch.cat([alone(p)[1] for p in stream.paths]), atol=2e-4, rtol=1e-3)
    compare(stream, inputs, out, lambda path: alone(path)[0][0])


@given(sequence_lists, st.integers(2, 5))
def test_a_convolution_reads_each_tokens_ancestors(sequences, width):
    def causal(x, weight, bias, activation):
        return F.conv1d(F.pad(x, (width - 1, 0)), weight[:, None], bias, groups=len(weight))

    stream, random = pack(list(map(np.array, sequences))), torch.Generator().manual_seed(0)
    x, weight = (torch.randn(*s, generator=random, requires_grad=True) for s in ((len(stream.tokens), 3), (3, width)))
    out = TreeRecurrence(stream).convolve(x, Convolution(weight, None, None, causal))
    compare(stream, (x, weight), out, lambda path: causal(x[path].T, weight, None, None).T)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear", "nemotron_h", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("flash", [False, True])
def test_on_the_routes_of_a_gpu_two_steps_are_those_of_transformers(kind, flash, tmp_path, one_rank, monkeypatch):
    """Without the C kernels: recurrences level by level in the model's own functions, and tiles or FlashAttention."""
    monkeypatch.setattr(cpu_recurrence, "library", lambda: None)
    monkeypatch.setattr(cpu_attention, "library", lambda dtype: None)
    monkeypatch.setattr(optional_kernels, "unserved", lambda *_: None)
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=varlen))
    model = save_family(tmp_path / "model", kind)
    trial = Trial(tmp_path / "model", model, False, attn_implementation="flash_attention_2" if flash else None)
    assert trial.routes() == ("fast", "fast") and not trial.engine.left_out
    trial.run(tmp_path)


def test_a_prompt_goes_through_a_hybrid_once(tmp_path, one_rank):
    trial, seen = Trial(tmp_path, save_family(tmp_path, "qwen3_5_text"), False), []
    for model in (trial.engine.model, trial.rollout.model):
        model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2].numel()))
    pairs = trial.generate(1)[0]
    prefixes = {(*p, *r)[:n] for p, r in pairs for n in range(1, len(p) + len(r))}
    assert sum(seen) == len({tuple(p[:n]) for p, _ in pairs for n in range(1, len(p) + 1)}) + sum(
        len(r) - 1 for _, r in pairs
    )
    seen.clear()
    trial.engine.infer(conformance.batch_of(pairs))
    assert seen == [len(prefixes)]
