"""One function that calls every operation, for the tests of each framework's transformations."""

import pytest
import torch

import softfuse as sf
from unfused import randn

compiles_states = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="its compiler cannot read a named tuple's property"
)


def functions_for(x):
    """Its framework's array functions, and the one that stops a gradient."""
    if isinstance(x, torch.Tensor):
        return torch, torch.detach
    import jax

    return jax.numpy, jax.lax.stop_gradient


def everything(x, mask, temperature, target, lengths):
    """A call of each operator, for x of shape (..., queries, keys)."""
    xp, constant = functions_for(x)
    options = {"mask": mask, "temperature": temperature, "scale": 0.5}
    keys = x.shape[-1]
    pieces = [(x[..., :2], (0, keys)), (x[..., 2:], (2, keys))]
    state = sf.merge_states(
        [sf.softmax_state(part, piece=piece, lengths=lengths) for part, piece in pieces]
    )
    logprobs, entropy = sf.token_logprobs(x, target, entropy=True, **options)
    parts = [
        sf.softmax_matmul(part, part.mT, piece=piece, lengths=lengths, return_state=True)
        for part, piece in pieces
    ]
    merged, merged_state = sf.merge_outputs(parts)
    weight = mask[:, None] * mask.clip(-1, 1)  # Exact steps, which a compiler cannot change.
    values = xp.broadcast_to(mask[:, None], (2, 1, keys, 3))
    q = x.reshape(-1, *x.shape[-2:])
    return (
        sf.linear_softmax(x, weight, mask, residual=x, dropout=0.3, seed=5, **options),
        xp.exp(sf.linear_log_softmax(x, constant(weight), residual=mask, lengths=lengths)),
        sf.linear_softmax_topk(x, weight, 2, mask, renormalize=True, **options).values,
        sf.linear_cross_entropy(x, weight, target, mask, z_loss=0.1),
        sf.linear_cross_entropy(x, constant(weight), target, mask, reduction="sum", lengths=keys),
        sf.linear_cross_entropy(x, weight, target, reduction="none", **options),
        sum(sf.linear_token_logprobs(x, weight, target, entropy=True, max_workspace=2**24)),
        sf.linear_divergence(x, weight, -xp.floor(x), xp.floor(weight), mask, beta=0.5),
        sf.divergence(x, xp.floor(x) ** 2, counted=target >= 0, reduction="none", lengths=lengths),
        merged + merged_state.logsumexp[..., None],
        sf.softmax_matmul(x, values, dropout=0.3, seed=5, mask=mask),
        sf.softmax_matmul(x, x.mT, **options),
        sf.attention(
            q, q.clip(-1, 1), q, sinks=q[:, 0, 0], causal=True, mask=mask[0], dropout=0.3, seed=5
        ),
        sf.attention(x, q[0], q[-1], scale=0.5, temperature=temperature, softcap=4.0),
        sf.softmax(x),
        sf.softmax(x, causal="lower_right", window=(keys // 2, None), mask=mask),
        sf.softmax(x, dropout=0.3, seed=5, **options),
        sf.log_softmax(x, -2, dtype=xp.float64, softcap=3.0),
        sf.softmax(x, state=state, lengths=lengths),
        state.logsumexp,
        sf.logsumexp(x, (-1, -2), keepdim=True, mask=mask),
        sf.cross_entropy(x, target, dim=-1, label_smoothing=0.1, **options),
        sf.cross_entropy(x, sf.softmax(-x), dim=-1, reduction="none"),
        sf.token_logprobs(x, target),
        sf.token_logprobs(x, xp.stack([target, lengths - 1], -1), predictions=True)[0],
        logprobs + entropy,
        sf.softmax_topk(x, 2, **options).values,
        sf.filtered_softmax(x, top_k=3, min_p=0.01, **options),
    )


def inputs(device, *shape, seed=0):
    x = randn(shape, device, seed=seed)
    target = x.argmin(-1)
    target.view(-1)[::4] = -100
    temperature = (x.detach()[..., 0].abs() + 0.5).requires_grad_()
    return x, randn(shape[-1], device, seed=seed + 1), temperature, target, x.argmax(-1) + 1


def calls_without_dropout(batch):
    """By name, a function of arrays that calls one operation, and float64 tensors for it."""

    def floats(*shape):
        return randn(shape, "cpu", torch.float64, seed=sum(shape) + len(shape))

    rows = (batch, 4, 6)
    x, mask, weight, bias = floats(*rows, 8), floats(4, 1, 8), floats(10, 8), floats(10)
    k, v, shared = floats(batch, 2, 12, 8), floats(batch, 2, 12, 2), floats(4, 8, 2)
    temperature = (floats(batch, 1, 6).detach().abs() + 0.5).requires_grad_()
    target = x.argmin(-1).where(x[..., 0] > 0, -100)
    lengths, weights = x.argmax(-1)[:, :, :1] + 1, floats(8).detach().abs()
    state = [each.detach().requires_grad_() for each in sf.softmax_state(x)]

    def attend(q, k, v, **options):
        out, state = sf.attention(q, k, v, return_state=True, **options)
        return out, state.logsumexp

    def merged(x, v):
        parts = [sf.softmax_matmul(each, v, return_state=True) for each in (x, -x)]
        return sf.merge_outputs(parts)[0], sf.merge_states(s for _, s in parts).logsumexp

    listed = {
        "softmax": (lambda x, m, t: sf.softmax(x, mask=m, temperature=t), x, mask, temperature),
        "band": (lambda x, n: sf.softmax(x, causal="lower_right", lengths=n), x, lengths),
        "state": (lambda x, *state: sf.softmax(x, state=sf.SoftmaxState(*state)), x, *state),
        "log_softmax": (lambda x, mask: sf.log_softmax(x, 1, mask=mask), x, mask),
        "logsumexp": (lambda x, mask: sf.logsumexp(x, (1, 3), mask=mask), x, floats(6, 1)),
        "softmax_state": (lambda x: sf.softmax_state(x, 2).logsumexp, x),
        "softmax_topk": (lambda x, t: sf.softmax_topk(x, 2, temperature=t), x, temperature),
        "filtered_softmax": (
            lambda x, t: sf.filtered_softmax(x, top_p=0.8, temperature=t),
            x,
            temperature,
        ),
        "cross_entropy": (
            lambda x, t, w: sf.cross_entropy(x, t, dim=-1, class_weight=w, z_loss=0.1),
            *(x, target, weights),
        ),
        "soft targets": (lambda x, p: sf.cross_entropy(x, p, dim=1), x, x.detach().softmax(1)),
        "token_logprobs": (lambda x, t: sf.token_logprobs(x, t, entropy=True), x, target),
        "several targets": (
            lambda x, t: sf.token_logprobs(x, t, predictions=True),
            *(x, torch.stack([target, target.flip(-1)], -1)),
        ),
        "divergence": (
            lambda x, other, counted: sf.divergence(x, other, beta=0.3, counted=counted),
            *(x, x.detach().flip(-1), target >= 0),
        ),
        "softmax_matmul": (lambda x, v, m: sf.softmax_matmul(x, v, mask=m), x, shared, mask),
        "merges": (merged, x, shared),
        "attention": (
            lambda q, k, v, s, t, m: attend(q, k, v, sinks=s, temperature=t, mask=m),
            *(x, k, v, floats(4), temperature, floats(6, 12)),
        ),
        "causal": (lambda q, k, v: attend(q, k, v, causal="lower_right"), x, k, floats(2, 12, 2)),
        "packed": (
            lambda q, offsets: attend(q, q, q, cu_seqlens=offsets, causal=True),
            *(floats(4, 6, 8), torch.tensor([0, 1, 4, 6])),
        ),
        "linear_softmax": (
            lambda x, w, b, r: sf.linear_softmax(x, w, b, residual=r),
            *(x, weight, bias, floats(6, 10)),
        ),
        "linear_log_softmax": (sf.linear_log_softmax, x, weight),
        "linear_softmax_topk": (lambda x, w: sf.linear_softmax_topk(x, w, 3), x, weight),
        "linear_cross_entropy": (sf.linear_cross_entropy, x, weight, target, bias),
        "linear_token_logprobs": (sf.linear_token_logprobs, x, weight, target),
        "linear_divergence": (
            sf.linear_divergence,
            *(x, weight, floats(*rows, 2).detach(), floats(10, 2).detach(), bias),
        ),
    }
    return {name: (function, arguments) for name, (function, *arguments) in listed.items()}
