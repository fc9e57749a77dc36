"""An output layer's logits, which need not be made if only the loss wants them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import softfuse as sf
from softfuse.transformers._lazy import Lazy, placeholder
from softfuse.transformers._require import require

Step = tuple[str, tuple[Any, ...]]  # A tensor's method, and its arguments.

_MULTIPLICATIONS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
_DIVISIONS = (torch.div, Tensor.div, Tensor.__truediv__)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class HeadCall:
    """One call of the output layer: enough to make its result later."""

    def __init__(self, x: Tensor, head: nn.Linear, max_workspace: int | None) -> None:
        self.operands = [x, head.weight] if head.bias is None else [x, head.weight, head.bias]
        self.max_workspace = max_workspace
        self.shape = (*x.shape[:-1], head.weight.shape[0])
        self.device = x.device
        is_cast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
        is_cast = is_cast and x.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
        self.records_gradients = torch.is_grad_enabled()
        self.is_compiled = torch.compiler.is_compiling()
        self.checksums: list[Tensor] | None = None
        self.is_bypassed = False  # By a loss, whose gradient goes straight to the operands.

    def seal(self) -> None:
        """The model has returned, so from now on the operands may change."""
        self.checksums = [_checksum(each) for each in self.operands]

    def run(self, operands: list[Tensor]) -> Tensor:
        if self.checksums is not None:
            for operand, checksum in zip(self.operands, self.checksums, strict=True):
                require(
                    _is_unchanged(operand, checksum),
                    RuntimeError,
                    "softfuse: these logits are made at their first use, but the output layer's "
                    "weights or input have changed since the forward pass; use them before the "
                    "optimizer's step, or use patch(model, loss=False)",
                )
        with torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False):
            return nn.functional.linear(*[each.to(self.dtype) for each in operands])


class Logits(Lazy):
    """Notes what score options can express, which is `outer * tanh(inner * logits)`.

    Any other use makes the tensor, by the very steps that were asked for.
    """

    call: HeadCall
    steps: tuple[Step, ...]
    factors: tuple[float, ...]  # Inner, and after a tanh also outer.
    hooks: dict[int, Callable[[Tensor], Tensor | None]] | None  # For `made`, once it is there.

    @staticmethod
    def of(
        call: HeadCall,
        dtype: torch.dtype,
        steps: tuple[Step, ...] = (),
        factors: tuple[float, ...] = (1.0,),
    ) -> "Logits":
        if torch.compiler.is_compiling():  # A graph would run the backward pass on zeros.
            logits = placeholder(call.shape, dtype, call.device).as_subclass(Logits)
        else:
            logits = _Backward.apply(call, steps, dtype, *call.operands)
        logits.call, logits.steps, logits.factors = call, steps, factors
        logits.made, logits.hooks = None, None
        return logits

    def make(self) -> Tensor:
        if self.call.is_compiled and self.call.records_gradients and _is_in_autograd_function():
            raise RuntimeError(
                "softfuse: an autograd.Function would get no gradient through a compiled model's "
                "logits; pass it logits.clone()"
            )
        if self.made is None:
            with torch.inference_mode(False), torch.set_grad_enabled(self.call.records_gradients):
                self.made = _after(self.steps, self.call.run(self.call.operands))
            if self.hooks is not None:
                self.made._backward_hooks = self.hooks
                self.made.grad_fn._register_hook_dict(self.made)  # type: ignore[union-attr]
        return self.made

    def defer(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if function is Tensor.clone and _is_in_autograd_function():  # As DDP does to outputs.
            return self._then("clone")
        if keywords:
            return None
        if function is Tensor.register_hook and not self.call.is_compiled:  # As FSDP does.
            with torch._C.DisableTorchFunctionSubclass():
                handle = function(self, *arguments)
                self.hooks = self._backward_hooks
            return handle
        if torch.is_grad_enabled() != self.call.records_gradients:
            return None
        if function is Tensor.float:  # As Accelerate does to outputs.
            return self if self.dtype == torch.float32 else self._then("float")
        if self.call.checksums is not None:  # The loss is past, so this is the caller's use.
            return None
        if function is Tensor.contiguous:
            return self
        if function in (torch.tanh, Tensor.tanh) and len(self.factors) == 1:
            return self._then("tanh", factors=(*self.factors, 1.0))
        if len(arguments) == 1 and type(arguments[0]) in (int, float) and arguments[0] != 0:
            [number], (*earlier, last) = arguments, self.factors
            if function in _MULTIPLICATIONS:
                return self._then("mul", number, factors=(*earlier, last * number))
            if function in _DIVISIONS:
                return self._then("div", number, factors=(*earlier, last / number))
        return None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        # FSDP and the like hook every output, only to learn that the backward pass has begun.
        owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if not owner.startswith(("torch.", "deepspeed.")):
            self._require_the_gradient("register_hook")
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        self._require_the_gradient("retain_grad")
        super().retain_grad()

    def _require_the_gradient(self, name: str) -> None:
        if self.call.is_bypassed:
            raise RuntimeError(
                f"softfuse: logits.{name} would miss the fused loss's gradient, which does not "
                "pass through the logits; use patch(model, loss=False)"
            )

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        inner, *outer = self.factors
        if self.made is not None or self.hooks or (outer and outer[0] <= 0):
            return sf.cross_entropy(self.make(), target, dim=-1, **options)
        options |= {"scale": inner * outer[0], "softcap": outer[0]} if outer else {"scale": inner}
        x, weight, *bias = self.call.operands
        self.call.is_bypassed = True
        return sf.linear_cross_entropy(
            x, weight, target, *bias, max_workspace=self.call.max_workspace, **options
        )

    def _then(self, method: str, *arguments: Any, factors: tuple[float, ...] = ()) -> "Logits":
        dtype = torch.float32 if method == "float" else self.dtype
        steps = (*self.steps, (method, arguments))
        return Logits.of(self.call, dtype, steps, factors or self.factors)


class _EagerLogits(Logits):
    """Also serves calls from C++, such as `torch.tensor`'s. torch.compile cannot make these."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(cls, cls.make, (arguments, keywords or {}))
        return operator(*arguments, **keywords)


class _Backward(torch.autograd.Function):
    """A placeholder with the logits' gradient.

    An `autograd.Function` that is given the logits links to it.
    """

    @staticmethod
    def forward(
        ctx: Any, call: HeadCall, steps: tuple[Step, ...], dtype: torch.dtype, *operands: Tensor
    ) -> Tensor:
        ctx.call, ctx.steps = call, steps
        ctx.set_materialize_grads(False)
        return Tensor._make_subclass(_EagerLogits, placeholder(call.shape, dtype, call.device))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        operands = [each.detach().requires_grad_() for each in ctx.call.operands]
        if gradient is None:
            return (None,) * (3 + len(operands))
        with torch.enable_grad():
            logits = _after(ctx.steps, ctx.call.run(operands))
        return None, None, None, *torch.autograd.grad(logits, operands, gradient)


def _after(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    for method, arguments in steps:
        logits = getattr(logits, method)(*arguments)
    return logits


def _is_in_autograd_function() -> bool:
    """Its `forward` turns forward-mode gradients off, which `no_grad` does not."""
    if torch.compiler.is_compiling():
        return False
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _checksum(operand: Tensor) -> Tensor:
    """Version counters miss fused optimizers and writes to `.data`.

    Integers give the same sum in any order. Scaling a row by 2 can leave that sum as it was, but
    not the row's first entry.
    """
    bits = operand.detach().view(_INTEGERS[operand.dtype.itemsize])
    rows = bits.unsqueeze(-1) if bits.ndim == 1 else bits
    return torch.stack((rows.sum(-1, dtype=rows.dtype), rows[..., 0]))


def _is_unchanged(operand: Tensor, checksum: Tensor) -> Tensor:
    # FSDP frees a parameter's memory and leaves its shape.
    is_freed = (
        not torch.compiler.is_compiling()
        and operand.untyped_storage().nbytes() == 0 < operand.numel()
    )
    if is_freed or (now := _checksum(operand)).shape != checksum.shape:
        return torch.tensor(False)
    return (now == checksum).all()
