from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hybridrl.engine import MicroBatching
from hybridrl.engine.kernels import cpu_attention
from hybridrl.engine.micro_batches import plan_micro_batches
from hybridrl.engine.packing import Row, pack, read_rows
from hybridrl.engine.tree.attention import Images, LayerSpec, TreeAttention
from hybridrl.engine.tree.sequences import Copies, has_few_copies
from tests.oracle import random_batch

sequence_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8), min_size=1, max_size=10)


@given(sequence_lists)
def test_the_stream_holds_each_distinct_prefix_once(sequences):
    stream = pack([np.array(s) for s in sequences])
    assert len(stream.tokens) == len({tuple(s[: n + 1]) for s in sequences for n in range(len(s))})
    for sequence, path in zip(sequences, stream.paths, strict=True):
        assert stream.tokens[path].tolist() == sequence
        assert stream.positions[path].tolist() == list(range(len(sequence)))
        for depth, i in enumerate(path):
            assert [j for j in range(i + 1) if i < stream.ends[j]] == path[: depth + 1].tolist()


@given(sequence_lists, st.integers(1, 20), st.booleans(), st.booleans())
def test_micro_batches_partition_the_rows_within_the_budget(sequences, budget, packed, share):
    rows = [Row(np.array([*s, 0]), min(2, len(s)), np.arange(len(s) + 1 - min(2, len(s)))) for s in sequences]
    plan = plan_micro_batches(rows, MicroBatching(tokens=budget), packed=packed, share=share)
    assert sorted(i for part in plan for i in part) == list(range(len(rows)))
    for part in plan:
        inputs = [rows[i].inputs for i in part]
        cost = len(pack(inputs, share).tokens) if packed else len(part) * max(map(len, inputs))
        assert cost <= budget or len(part) == 1


def test_a_group_that_fits_a_micro_batch_is_not_cut():
    rows = [Row(np.array([g] * 10 + [r] * 4), 10, np.arange(4)) for r in range(3) for g in range(3)]
    plan = plan_micro_batches(rows, MicroBatching(tokens=35), packed=True, share=True)
    assert [{i % 3 for i in part} for part in plan] == [{0}, {1}, {2}]


def check_attention(sequences, in_c, window=None, group=2, sizes=(8, 6), chunk=None, has_sinks=False, two_way=False):
    stream = pack([np.array(s) for s in sequences])
    generator = torch.Generator().manual_seed(0)
    shapes = [(2 * group, sizes[0]), (2, sizes[0]), (2, sizes[1]), (2 * group, sizes[1])]
    q, k, v, pull = (torch.randn(len(stream.tokens), *s, generator=generator, requires_grad=True) for s in shapes)
    assert cpu_attention.serves(q, k, v), "the tests need a C compiler"
    sinks = torch.randn(2 * group, generator=generator, requires_grad=True) if has_sinks else None
    horizons = np.arange(len(stream.tokens))
    for path in stream.paths if two_way else ():  # Tokens 90 to 99 are an image, across the bound of a tile.
        horizons[path[90:100]] = path[99]
    with patch.object(cpu_attention, "serves", return_value=in_c):
        attend = TreeAttention(stream, images=Images(horizons, True, True) if two_way else None)
        out = attend(q, k, v, LayerSpec(0, 0.3, window, None, chunk, sinks))
    expected = torch.zeros_like(out)
    for path in stream.paths:
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        scores = torch.einsum("qhd,khd->hqk", q[path], k[path].repeat_interleave(group, 1)) * 0.3
        chunks, image = torch.arange(len(path)) // (chunk or 10**6), torch.arange(len(path)) // 10 == 9
        ahead = (distance < 0) & ~(two_way & image[:, None] & image)
        scores[:, ahead | (distance >= (window or 10**6)) | (chunks[:, None] != chunks)] = -torch.inf
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(path), 1)], -1) if has_sinks else scores
        weights = scores.softmax(-1)[..., : len(path)]
        expected[path] = torch.einsum("hqk,khd->qhd", weights, v[path].repeat_interleave(group, 1))
    inputs = q, k, v, *[sinks] * has_sinks
    ours, theirs = ((x, *torch.autograd.grad(x, inputs, pull)) for x in (out, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-5 * group, rtol=1e-4)


@pytest.mark.parametrize("in_c", [False, True])
@pytest.mark.parametrize("window", [None, 7, 150])
@pytest.mark.parametrize("kind", ["plain", "has_sinks", "two_way"])
def test_attention_over_a_tree_equals_each_sequence_alone(in_c, window, kind, three_threads):
    random = np.random.default_rng(0)
    prompt = random.integers(50, size=230)
    sequences = [np.concatenate([prompt[:cut], random.integers(50, size=120)]) for cut in (230, 230, 100, 0)]
    check_attention(sequences, in_c, window, **({} if kind == "plain" else {kind: True}))


@given(sequence_lists, st.booleans(), st.integers(1, 5))
def test_chunks_begin_at_the_same_positions_in_every_branch(sequences, in_c, chunk):
    check_attention(sequences, in_c, chunk=chunk)


@given(sequence_lists, st.sampled_from([None, 1, 3]), st.sampled_from([1, 7, 50]), st.tuples(*[st.integers(1, 40)] * 2))
def test_the_c_kernel_serves_any_tree_and_any_heads(sequences, window, group, sizes):
    check_attention(sequences, True, window, group, sizes)


@pytest.mark.parametrize("sizes", [(64, 64), (21, 5)])
def test_in_bfloat16_the_c_kernel_rounds_little_but_its_results(sizes):
    stream, generator = pack([np.arange(150), np.r_[:99, :60], np.arange(7)]), torch.Generator().manual_seed(0)
    shapes = [(6, sizes[0]), (2, sizes[0]), (2, sizes[1]), (6, sizes[1])]
    *inputs, pull = (torch.randn(len(stream.tokens), *s, generator=generator).bfloat16() for s in shapes)
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        own = [x.to(dtype).requires_grad_() for x in inputs]
        out = cpu_attention.attend(*own, stream, 0.2, 120)
        results.append([out, *torch.autograd.grad(out, own, pull.to(dtype))])
    for rounded, exact in zip(*results, strict=True):
        assert rounded.dtype == torch.bfloat16 and (rounded - exact).norm() < 2**-7 * exact.norm()


def test_without_a_compiler_attention_says_so_and_goes_on(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu_attention, "library", cpu_attention.library.__wrapped__)
    x = torch.ones(3, 1, 4)
    torch.testing.assert_close(TreeAttention(pack([np.arange(3)]))(x, x, x, LayerSpec(0, 1.0)), x)
    assert "no-such-compiler" in caplog.text


def test_a_gpu_copies_a_bounded_number_of_keys():
    trees = (np.r_[:1000, np.tile(np.arange(1000, 1050), responses)] for responses in (8, 64))
    assert list(map(has_few_copies, trees)) == [True, False]


def test_the_gradients_of_many_copies_are_summed_without_loss():
    x = torch.ones(1, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    Copies.apply(x, torch.zeros(1024, dtype=torch.int64)).sum().backward()
    assert (x.grad == 1024).all()


def test_a_hole_in_the_attention_mask_is_refused():
    batch = random_batch()
    batch.batch["attention_mask"][3, 38] = 0
    with pytest.raises(ValueError, match="Row 3 needs"):
        read_rows(batch)
