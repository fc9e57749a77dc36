"""Each operation as plain PyTorch steps: in float64 the reference, and otherwise the peer whose
error sets the bound for losses and gradients."""

import numpy as np
import pytest
import torch

import softfuse as sf
from reference import kept_by_dropout, visible


def scores(x, dim=-1, *, scale=1.0, softcap=None, temperature=1.0, **masking):
    """The scores, and which of them are visible."""
    on_host = {
        key: (value.detach().double() if value.is_floating_point() else value).cpu().numpy()
        if torch.is_tensor(value)
        else value
        for key, value in masking.items()
    }
    keep = torch.from_numpy(visible(x.shape, dim, **on_host)).to(x.device)
    s = torch.where(keep, x, 0) * scale
    if softcap is not None:
        s = softcap * torch.tanh(s / softcap)
    if (mask := masking.get("mask")) is not None and mask.is_floating_point():
        s = s + torch.where(keep, mask, 0).to(x.dtype)
    if torch.is_tensor(temperature):
        temperature = _along_rows(temperature, x, dim).to(x.dtype)
    return torch.where(keep, s / temperature, -torch.inf), keep


def _along_rows(per_row, x, dim):
    for axis in sorted(np.atleast_1d(dim) % x.ndim) if per_row.ndim else []:
        per_row = per_row.unsqueeze(int(axis))
    return per_row


def _logs(x, dim, state=None, **options):
    """Log-probabilities, which are finite where `keep` is false, and logsumexp."""
    s, keep = scores(x, dim, **options)
    is_empty = ~keep.any(dim, keepdim=True)
    s = torch.where(is_empty, 0, s)
    total = s.logsumexp(dim, keepdim=True)
    if state is not None:
        logs = s - _along_rows(state.max.detach() + state.sum.log(), x, dim).to(x.dtype)
    else:
        logs = s.log_softmax(dim) if isinstance(dim, int) else s - total
    return torch.where(keep, logs, 0), keep, torch.where(is_empty, -torch.inf, total).squeeze(dim)


def log_softmax(x, dim=-1, **options):
    logs, keep, _ = _logs(x, dim, **options)
    return torch.where(keep, logs, -torch.inf)


def softmax(x, dim=-1, *, dropout=0.0, seed=None, **options):
    if isinstance(dim, int) and "state" not in options:
        s, keep = scores(x, dim, **options)
        result = torch.where(keep.any(dim, keepdim=True), s, 0).softmax(dim) * keep
    else:
        result = log_softmax(x, dim, **options).exp()
    if not dropout:
        return result
    kept = kept_by_dropout(x.shape, dim, dropout, seed, options.get("piece", (0,))[0])
    return result * torch.from_numpy(kept).to(x.device) / (1 - dropout)


def softmax_matmul(a, v, **options):
    batch = torch.broadcast_shapes(a.shape[:-2], v.shape[:-2])
    return softmax(a.expand(*batch, *a.shape[-2:]), **options) @ v


def attention(q, k, v, *, sinks=None, scale=None, dropout=0.0, seed=None, state=False, **options):
    """With `state`, also logsumexp."""
    heads = max(each.shape[-3] if each.ndim > 2 else 1 for each in (q, k, v))
    k, v = (
        each.repeat_interleave(heads // each.shape[-3], -3) if each.ndim > 2 else each
        for each in (k, v)
    )
    raw = q @ k.mT
    raw = raw.expand(*torch.broadcast_shapes(raw.shape[:-2], v.shape[:-2]), *raw.shape[-2:])
    options["scale"] = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    if sinks is None:
        weights = softmax(raw, **options)
        total = logsumexp(raw, **options) if state else None
    else:
        s = scores(raw, **options)[0]
        s = torch.cat([s, sinks.to(s).view(-1, 1, 1).expand(*s.shape[:-1], 1)], -1)
        weights, total = s.softmax(-1)[..., :-1], s.logsumexp(-1)
    if dropout:
        kept = kept_by_dropout(raw.shape, -1, dropout, seed, options.get("piece", (0,))[0])
        weights = weights * torch.from_numpy(kept).to(q.device) / (1 - dropout)
    return (weights @ v, total) if state else weights @ v


def heads(device, dtype, m, n, size, width=None, q_heads=(2,), key_heads=None):
    """q, k and v, whose scores have a spread of about 2."""
    key_heads = q_heads if key_heads is None else key_heads
    return (
        randn((*q_heads, m, size), device, dtype),
        randn((*key_heads, n, size), device, dtype, seed=6, spread=1),
        randn((*key_heads, n, size if width is None else width), device, dtype, seed=1),
    )


def logsumexp(x, dim=-1, **options):
    return _logs(x, dim, **options)[2]


def cross_entropy(
    logits,
    target,
    *,
    dim=-1,
    class_weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    **options,
):
    logs, keep, total = _logs(logits, dim, **options)
    logs, keep = logs.movedim(dim, -1), keep.movedim(dim, -1)
    weights = torch.ones(logs.shape[-1]) if class_weight is None else class_weight
    weights = weights.to(logs)
    if target.is_floating_point():
        share, counted = target.movedim(dim, -1).to(logs), torch.ones_like(total).bool()
        denominator = total.numel()
    else:
        counted = target != ignore_index
        share = (target[..., None] == torch.arange(len(weights), device=logs.device)).to(logs)
        denominator = (share * weights * counted[..., None]).sum()
    share = (1 - label_smoothing) * share + label_smoothing * keep.to(logs) / keep.sum(
        -1, keepdim=True
    )
    losses = torch.where(counted, z_loss * total**2 - (share * weights * logs).sum(-1), 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / denominator}[reduction]


def token_logprobs(logits, target, *, ignore_index=-100, entropy=False, **options):
    logs, keep, _ = _logs(logits, -1, **options)
    counted = target != ignore_index
    picked = logs.gather(-1, (target * counted)[..., None]).squeeze(-1) * counted
    return (picked, -(logs.exp() * logs * keep).sum(-1) * counted) if entropy else picked


def softmax_topk(x, k, *, log=False, renormalize=False, indices, **options):
    """Near-ties may fall either way in another precision, so the choice is given."""
    logs = log_softmax(x, **options).gather(-1, indices)
    if renormalize:
        logs = scores(x, **options)[0].gather(-1, indices).log_softmax(-1)
    return logs if log else logs.exp()


def logits(x, weight, bias=None, residual=None):
    if bias is None or bias.dtype == x.dtype:
        result = torch.nn.functional.linear(x, weight, bias)
    else:
        result = torch.nn.functional.linear(x, weight) + bias
    return (result if residual is None else result + residual).to(x.dtype)


def linear_softmax(x, weight, bias=None, *, residual=None, **options):
    return softmax(logits(x, weight, bias, residual), **options)


def linear_log_softmax(x, weight, bias=None, *, residual=None, **options):
    return log_softmax(logits(x, weight, bias, residual), **options)


def linear_softmax_topk(x, weight, k, bias=None, *, residual=None, **options):
    return softmax_topk(logits(x, weight, bias, residual), k, **options)


def linear_cross_entropy(x, weight, target, bias=None, *, max_workspace=None, **options):
    return cross_entropy(logits(x, weight, bias), target, **options)


def linear_token_logprobs(x, weight, target, bias=None, *, max_workspace=None, **options):
    return token_logprobs(logits(x, weight, bias), target, **options)


def head(device, dtype, rows, features, classes):
    """x, a weight, targets of which every seventh is ignored, and a bias."""
    x, weight, bias = layer(device, dtype, rows, features, classes)
    target = torch.randint(classes, x.shape[:-1], generator=torch.Generator().manual_seed(4))
    target.view(-1)[1::7] = -100
    return x, weight, target.to(device), bias


def least_workspace(function, *arguments, **options):
    with pytest.raises(ValueError, match="max_workspace is 0; expected at least") as refusal:
        function(*arguments, max_workspace=0, **options)
    return int(str(refusal.value).split()[-2])


def assert_accurate(operation, x, *arguments, ours=None, **options):
    """Results and gradients, within twice the unfused steps' error or a few epsilons."""
    chosen, given_type = {}, x.dtype
    if operation.endswith("topk"):
        chosen["indices"] = getattr(sf, operation)(x, *arguments, **options).indices

    def evaluate(function, dtype, extra, x=x):
        leaves = []

        def convert(value):
            if isinstance(value, sf.SoftmaxState):
                return sf.SoftmaxState(*map(convert, value))
            if not torch.is_tensor(value) or not value.is_floating_point():
                return value
            converted = value.detach().to(dtype or value.dtype).requires_grad_(value.requires_grad)
            leaves.extend([converted] * value.requires_grad)
            return converted

        results = function(
            *map(convert, (x, *arguments)), **{k: convert(v) for k, v in options.items()}, **extra
        )
        results = results if isinstance(results, tuple) else (results,)
        results = [each for each in results if each.is_floating_point()]
        generator = torch.Generator().manual_seed(5)
        upstream = [
            torch.randn(each.shape, generator=generator).to(given_type).to(each) for each in results
        ]
        return [*results, *torch.autograd.grad(results, leaves, upstream)]

    results = evaluate(ours or getattr(sf, operation), None, {})
    exact = evaluate(globals()[operation], torch.float64, chosen)
    peers = evaluate(globals()[operation], None, chosen)
    # With score options, the bound is for scores within 4 eps of the exact ones, such as these.
    nearby = [exact]
    if x.dtype == torch.float32 and options.keys() & {"softcap", "temperature"}:
        for seed in range(70, 74):
            signs = randn(x.shape, x.device, torch.float64, seed=seed, grad=False).sign()
            moved = x.double() * (1 + 4 * torch.finfo(x.dtype).eps * signs)
            nearby.append(evaluate(globals()[operation], torch.float64, chosen, moved))
    for index, (own, expected, peer) in enumerate(zip(results, exact, peers, strict=True)):
        assert own.shape == expected.shape
        finite = expected.isfinite()
        torch.testing.assert_close(own[~finite].double(), expected[~finite], equal_nan=True)
        floor = torch.finfo(own.dtype).eps * (2 if own.itemsize == 2 else 8)
        if own.dtype == torch.float64:
            floor *= 64  # The reference has the same precision, and its own error.
        norm = expected[finite].norm()
        error, peer_error = ((each.double() - expected)[finite].norm() for each in (own, peer))
        bound = max(2 * peer_error.nan_to_num(0), floor * norm) + max(
            (each[index] - expected)[finite].norm() for each in nearby
        )
        case = f"result {index} for {tuple(x.shape)} with {list(options)}"
        assert error <= bound, f"{case}: {error / norm:.2e} against {bound / norm:.2e}"


def layer(device, dtype, rows, features, classes):
    """x, a weight and a bias, whose logits have a spread of about 3."""
    rows = rows if isinstance(rows, tuple) else (rows,)
    return (
        randn((*rows, features), device, dtype, spread=1),
        randn((classes, features), device, dtype, seed=1, spread=3 / max(features, 1) ** 0.5),
        randn((classes,), device, dtype, seed=8, spread=1),
    )


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


def option_sets(device, dtype, m, n):
    """For scores of shape (2, m, n)."""

    def mask(*shape, dtype=dtype):
        return randn(shape, device, dtype, seed=2)

    def integers(*values):
        return torch.tensor(values, device=device)[:, None]

    keep = mask(m, n).detach() > -1
    keep[min(3, m - 1)] = False
    temperature = (randn((2, m), device, seed=3, grad=False).abs() + 0.5).requires_grad_()
    return [
        {"scale": 0.125},
        {"scale": -1.5, "temperature": 3.0},
        {"causal": "upper_left"},
        {"causal": "lower_right", "scale": 0.5},
        {"causal": "lower_right", "window": (37, None), "lengths": integers(n - 5, 70)},
        {"causal": "upper_left", "window": (9, 0), "piece": (21, n + 50)},
        {"lengths": integers(0, n // 2 + 1)},
        {"softcap": 2.0},
        {"temperature": temperature},
        {"mask": keep},
        {"mask": mask(2, m, n), "causal": "lower_right"},
        {"mask": mask(m, n, dtype=torch.float32), "temperature": 0.5},
        {"mask": mask(2, 1, n)},
        {"mask": mask(n), "softcap": 5.0, "dropout": 0.25, "seed": 7, "piece": (3, n + 3)},
        {"dropout": 0.5, "seed": 2**63 + 1, "causal": "upper_left"},
    ]


def randn(shape, device, dtype=torch.float32, *, seed=0, spread=2.0, grad=True):
    values = spread * torch.randn(
        shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    )
    return values.to(device, dtype).requires_grad_(grad)
