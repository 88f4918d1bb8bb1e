"""The gated delta rule for the shims of both engines, token by token."""

import torch
import torch.nn.functional as F


def gates(a_log, a, b, dt_bias):
    return (-a_log.float().exp() * F.softplus(a.float() + dt_bias))[None], b.sigmoid()[None]


def scan(q, k, v, decay, rate, states, slots, starts, marks=None):
    """Tokens are `(1, tokens, heads, size)`. `marks` has for each sequence an offset, and a slot for that state."""
    q, k = (x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    out, starts = torch.zeros_like(v), starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        state = states[slot].float()
        for t in range(starts[row], starts[row + 1]):
            state = state * decay[0, t, :, None, None].exp()
            written = (v[0, t] - torch.einsum("hkv,hk->hv", state, k[t])) * rate[0, t, :, None]
            state = state + k[t, :, :, None] * written[:, None]
            out[0, t] = torch.einsum("hkv,hk->hv", state, q[t]) * q.shape[-1] ** -0.5
            if marks and marks[0][row] == t + 1 - starts[row]:
                states[marks[1][row]] = state
        states[slot] = state
    return out
