"""Holds the operations to their plain steps: in float64 the reference, and otherwise the peer whose
error sets the bound for losses and gradients."""

import pytest
import torch

import softfuse as sf
from softfuse._operator import OPERATORS
from softfuse._ops.linear import logits_steps
from softfuse._steps import Rows

logits = logits_steps
logsumexp = OPERATORS["logsumexp"].steps
softmax_matmul = OPERATORS["softmax_matmul"].steps
linear_softmax = OPERATORS["linear_softmax"].steps


def scores(x, **options):
    """The scores, and which of them are visible."""
    rows = Rows(x, **options)
    return rows.scores, rows.keep


def attention(q, k, v, *, state=False, **options):
    """With `state`, also logsumexp."""
    results = OPERATORS["attention"].steps(q, k, v, return_state=state, **options)
    return (results[0], results[1].max + results[1].sum.log()) if state else results


def attention_step(operands, upstream, **options):
    """The result, and the gradients of q, k and v."""
    leaves = [each.detach().requires_grad_() for each in operands]
    out = sf.attention(*leaves, **options)
    return out, *torch.autograd.grad(out, leaves, upstream)


def assert_near(found, expected):
    """A row beside a hidden NaN is computed again, and rounds otherwise."""
    for own, other in zip(found, expected, strict=True):
        tolerance = torch.finfo(own.dtype).eps * (2 if own.itemsize == 2 else 16)
        assert (own.double() - other.double()).norm() <= tolerance * other.double().norm()


def heads(device, dtype, m, n, size, width=None, q_heads=(2,), key_heads=None):
    """q, k and v, whose scores have a spread of about 2."""
    key_heads = q_heads if key_heads is None else key_heads
    return (
        randn((*q_heads, m, size), device, dtype),
        randn((*key_heads, n, size), device, dtype, seed=6, spread=1),
        randn((*key_heads, n, size if width is None else width), device, dtype, seed=1),
    )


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
    steps, chosen, given_type = OPERATORS[operation].steps, {}, x.dtype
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
        constants = [results.max] if isinstance(results, sf.SoftmaxState) else []
        results = results[len(constants) :] if isinstance(results, tuple) else (results,)
        results = [each for each in results if each.is_floating_point()]
        generator = torch.Generator().manual_seed(5)
        upstream = [
            torch.randn(each.shape, generator=generator).to(given_type).to(each) for each in results
        ]
        return [*constants, *results, *torch.autograd.grad(results, leaves, upstream)]

    results = evaluate(ours or getattr(sf, operation), None, {})
    exact = evaluate(steps, torch.float64, chosen)
    peers = evaluate(steps, None, chosen)
    # With score options, the bound is for scores within 4 eps of the exact ones, such as these.
    nearby = [exact]
    if x.dtype == torch.float32 and options.keys() & {"softcap", "temperature"}:
        for seed in range(70, 74):
            signs = randn(x.shape, x.device, torch.float64, seed=seed, grad=False).sign()
            moved = x.double() * (1 + 4 * torch.finfo(x.dtype).eps * signs)
            nearby.append(evaluate(steps, torch.float64, chosen, moved))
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
