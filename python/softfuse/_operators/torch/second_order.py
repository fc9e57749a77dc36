"""The backward pass of softmax and log_softmax in differentiable steps, for `create_graph=True`."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from softfuse._kernels import reduced_axes, reduced_shape
from softfuse._operators.gradients import is_masked
from softfuse._scores import Scores


def backward(name: str, given: SimpleNamespace, call: Callable[..., Sequence[Any]]) -> list[Any]:
    """Takes the backward operator's arguments, and gives its results."""
    x, mask, temperatures = given.x, given.mask, given.temperatures
    precision = (
        "float64" if "float64" in (given.dtype, *str(given.grad.dtype).split(".")) else "float32"
    )
    real = getattr(torch, precision)
    axes = reduced_axes(x.ndim, given.dim)
    scores = Scores(*(getattr(given, field) for field in Scores._fields))

    def row_sum(values: torch.Tensor) -> torch.Tensor:
        return values.sum(axes, keepdim=True) if axes else values

    def along_rows(per_row: torch.Tensor) -> torch.Tensor:
        shape = iter(per_row.shape)
        sizes = [1 if axis in axes else next(shape, 1) for axis in range(x.ndim)]
        return per_row.to(real).reshape(sizes)

    def summed_for(per_row: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
        rows = terms.reshape(reduced_shape(x.shape, given.dim))
        return rows.sum_to_size(per_row.shape).to(per_row.dtype)

    state = given.state_max, given.state_sum
    if given.from_output:
        result = x.to(real)
    else:
        result = call(name, x, given.dim, precision, *state, 0.0, None, *scores)[0]
    upstream = given.grad.to(real)
    unit = result.new_zeros(()), result.new_ones(())
    if given.dropout:
        # With the state (0, 1), zeros give the factor of each entry.
        zeros = torch.zeros_like(result)
        where = Scores(piece=given.piece)
        upstream = (
            upstream
            * call(name, zeros, given.dim, None, *unit, given.dropout, given.seed, *where)[0]
        )

    if name == "softmax":
        probabilities = result
        direct = torch.where(result == 0, 0, upstream) * result
    else:
        probabilities = result.exp()
        direct = torch.where(result == -torch.inf, 0, upstream) if is_masked(given) else upstream
    total = row_sum(direct)
    of_scores = direct if given.state_sum is not None else direct - probabilities * total
    if is_masked(given):
        # In a row of NaN, only the options tell what is hidden. Zeros give -inf there.
        zeros = torch.zeros_like(result)
        constant = None if mask is None else mask.detach()
        where = scores._replace(mask=constant, temperatures=None, temperature=1.0)
        logs = call("log_softmax", zeros, given.dim, None, *unit, 0.0, None, *where)[0]
        of_scores = torch.where(logs == -torch.inf, 0, of_scores)
    temperature = given.temperature if temperatures is None else along_rows(temperatures)
    of_masked = of_scores / temperature

    of_x = of_masked * given.scale
    if not given.from_output:
        uncooled = torch.where(x.isfinite(), x.to(real), 0) * given.scale
        if given.softcap is not None:
            tanh = torch.tanh(uncooled / given.softcap)
            tanh = torch.where(x.isinf(), (x.detach().sign() * given.scale).sign(), tanh)
            uncooled = given.softcap * tanh
            of_x = of_x * (1 - tanh * tanh)

    gradients: list[Any] = [of_x.to(getattr(torch, given.dtype)), None, None, None]
    if given.wanted & 2:
        gradients[1] = of_masked.sum_to_size(mask.shape).to(mask.dtype)
    if given.wanted & 4:
        if mask is not None and mask.is_floating_point():
            uncooled = uncooled + torch.where(mask.isfinite(), mask.to(real), 0)
        gradients[2] = summed_for(temperatures, -row_sum(of_masked * uncooled) / temperature)
    if given.wanted & 8:
        divisor = along_rows(given.state_sum)
        gradients[3] = summed_for(given.state_sum, -total / torch.where(divisor == 0, 1, divisor))
    return gradients
