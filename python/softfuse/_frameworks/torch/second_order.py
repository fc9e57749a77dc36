"""The backward pass of softmax and log_softmax in differentiable steps, for `create_graph=True`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from softfuse._operator import OPERATORS, Given, Kernel, Operator
from softfuse._scores import is_masked, scores_of
from softfuse._shapes import reduced_axes, reduced_shape, type_name

OPERATIONS = ("softmax", "log_softmax")


def backward(
    operator: Operator, given: Given, call: Callable[[Kernel, Given], Sequence[Any]]
) -> Given:
    """Takes the backward kernel's arguments, and gives the gradients by their arguments' names."""
    x, dim = given["x"], given.get("dim")
    mask: Any = given.get("mask")
    temperatures: Any = given.get("temperatures")
    types = given["dtype"], type_name(given["grad_out"].dtype)
    precision = "float64" if "float64" in types else "float32"
    real = getattr(torch, precision)
    axes = reduced_axes(x.ndim, dim)
    wanted = operator.backward.differentiated(given["wanted"])

    def those(*names: str) -> Given:
        return {name: given[name] for name in names if given.get(name) is not None}

    def row_sum(values: torch.Tensor) -> torch.Tensor:
        return values.sum(axes, keepdim=True) if axes else values

    def along_rows(per_row: torch.Tensor) -> torch.Tensor:
        shape = iter(per_row.shape)
        sizes = [1 if axis in axes else next(shape, 1) for axis in range(x.ndim)]
        return per_row.to(real).reshape(sizes)

    def summed_for(per_row: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
        rows = terms.reshape(reduced_shape(x.shape, dim))
        return rows.sum_to_size(per_row.shape).to(per_row.dtype)

    def of_zeros(kernel: Kernel, options: Given) -> Any:
        """With the state (0, 1), they give each entry's factor or its logarithm."""
        unit = {"state_max": result.new_zeros(()), "state_sum": result.new_ones(())}
        return call(kernel, {"x": torch.zeros_like(result), "dim": dim} | unit | options)[0]

    if given["from_output"]:
        result = x.to(real)
    else:
        again = those("x", "dim", "state_max", "state_sum") | scores_of(given)
        result = call(operator.forward, again | {"dtype": precision})[0]
    upstream = given["grad_out"].to(real)
    if given.get("dropout"):
        upstream = upstream * of_zeros(operator.forward, those("dropout", "seed", "piece"))

    if operator.name == "softmax":
        probabilities = result
        direct = torch.where(result == 0, 0, upstream) * result
    else:
        probabilities = result.exp()
        direct = torch.where(result == -torch.inf, 0, upstream) if is_masked(given) else upstream
    total = row_sum(direct)
    of_scores = direct if "state_sum" in given else direct - probabilities * total
    if is_masked(given):  # In a row of NaN, only the options tell what is hidden.
        where = those("lengths", "causal", "window", "piece")
        where["mask"] = None if mask is None else mask.detach()
        logs = of_zeros(OPERATORS["log_softmax"].forward, where)
        of_scores = torch.where(logs == -torch.inf, 0, of_scores)
    temperature = (
        given.get("temperature", 1.0) if temperatures is None else along_rows(temperatures)
    )
    of_masked = of_scores / temperature

    scale, softcap = given.get("scale", 1.0), given.get("softcap")
    of_x = of_masked * scale
    if not given["from_output"]:
        capped = torch.where(x.isfinite(), x.to(real), 0) * scale
        if softcap is not None:
            tanh = torch.tanh(capped / softcap)
            tanh = torch.where(x.isinf(), (x.detach().sign() * scale).sign(), tanh)
            capped = softcap * tanh
            of_x = of_x * (1 - tanh * tanh)

    gradients = {"x": of_x.to(getattr(torch, given["dtype"]))} if "x" in wanted else {}
    if "mask" in wanted:
        gradients["mask"] = of_masked.sum_to_size(mask.shape).to(mask.dtype)
    if "temperatures" in wanted:
        if mask is not None and mask.is_floating_point():
            capped = capped + torch.where(mask.isfinite(), mask.to(real), 0)
        terms = -row_sum(of_masked * capped) / temperature
        gradients["temperatures"] = summed_for(temperatures, terms)
    if "state_sum" in wanted:
        divisor = along_rows(given["state_sum"])
        terms = -total / torch.where(divisor == 0, 1, divisor)
        gradients["state_sum"] = summed_for(given["state_sum"], terms)
    return gradients
