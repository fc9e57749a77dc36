"""An output layer's logits, which need not be made if only the loss wants them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import softfuse as sf
from softfuse.transformers._head_call import HeadCall
from softfuse.transformers._lazy import Lazy, placeholder

Step = tuple[str, tuple[Any, ...]]  # A tensor's method, and its arguments.

_MULTIPLICATIONS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
_DIVISIONS = (torch.div, Tensor.div, Tensor.__truediv__)
_ADDITIONS = (torch.add, Tensor.add, Tensor.__add__)
_RESHAPES = (Tensor.view, Tensor.reshape)


class Logits(Lazy):
    """Notes what the fused loss can express, which is `outer * tanh(inner * layer(x))`.

    Any other use makes the tensor, by the very steps that were asked for.
    """

    call: HeadCall
    steps: tuple[Step, ...]
    factors: tuple[float, ...]  # Inner, and after a tanh also outer.
    hooks: dict[int, Callable[[Tensor], Tensor | None]] | None  # For `made`, once it is there.
    viewed: "Logits | None"  # This is then those as a matrix, and shares their memory.

    @staticmethod
    def of(
        call: HeadCall,
        dtype: torch.dtype | None = None,
        steps: tuple[Step, ...] = (),
        factors: tuple[float, ...] = (1.0,),
        viewed: "Logits | None" = None,
    ) -> "Logits":
        dtype = call.dtype if dtype is None else dtype
        shape = call.shape if viewed is None else (math.prod(call.shape[:-1]), call.shape[-1])
        if torch.compiler.is_compiling():  # A graph would run the backward pass on zeros.
            logits = placeholder(shape, dtype, call.device).as_subclass(Logits)
        else:
            logits = _Backward.apply(call, steps, shape, dtype, *call.operands)
        logits.call, logits.steps, logits.factors = call, steps, factors
        logits.made, logits.hooks, logits.viewed = None, None, viewed
        return logits

    def is_just_the_layer(self) -> bool:
        """But for its type."""
        return self.factors == (1.0,) and self._is_untouched() and self.viewed is None

    def make(self, use: str = "a step of its own") -> Tensor:
        if self.call.is_compiled and self.call.records_gradients and _is_in_autograd_function():
            raise RuntimeError(
                "softfuse: an autograd.Function would get no gradient through a compiled model's "
                "logits; pass it logits.clone()"
            )
        if self.made is None:
            self.call.during.note_logits(f"its forward pass uses them in {use}")
            with torch.inference_mode(False), torch.set_grad_enabled(self.call.records_gradients):
                if self.viewed is None:
                    self.made = _after(self.steps, self.call.run(self.call.operands))
                else:
                    self.made = _after(self.steps[-1:], self.viewed.make())
            if not torch.compiler.is_compiling():  # Under FSDP they are copies, and large.
                self.call = self.call.without_operands()
            if self.hooks is not None:
                self.made._backward_hooks = self.hooks
                self.made.grad_fn._register_hook_dict(self.made)  # type: ignore[union-attr]
        return self.made

    def defer(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        is_in_forward = not self.call.during.has_ended  # Any later use is the caller's.
        records_alike = torch.is_grad_enabled() == self.call.records_gradients
        if function is nn.functional.cross_entropy and is_in_forward and records_alike:
            return self._as_in_torch(*arguments, **keywords)
        if keywords or self.viewed is not None:
            return None
        if function is Tensor.clone and _is_in_autograd_function():  # As DDP does to outputs.
            return self._then("clone")
        if function is Tensor.register_hook and not self.call.is_compiled:  # As FSDP does.
            with torch._C.DisableTorchFunctionSubclass():
                handle = function(self, *arguments)
                self.hooks = self._backward_hooks
            return handle
        if not records_alike:
            return None
        if function is Tensor.float:  # As Accelerate does to outputs.
            return self._in_type(torch.float32)
        dtype = arguments[0] if function is Tensor.to and len(arguments) == 1 else None
        if isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1:
            return self._in_type(dtype)
        return self._defer_a_step(function, *arguments) if is_in_forward else None

    def _defer_a_step(self, function: Callable[..., Any], *arguments: Any) -> "Logits | None":
        if function is Tensor.contiguous:
            return self
        if function in (torch.tanh, Tensor.tanh) and len(self.factors) == 1:
            return self._then("tanh", factors=(*self.factors, 1.0))
        if function in _RESHAPES:
            return self._as_matrix(arguments)
        if len(arguments) != 1:
            return None
        [other], (*earlier, last) = arguments, self.factors
        if function in _ADDITIONS and isinstance(other, Tensor):
            return self._plus(other)
        if type(other) in (int, float) and other != 0:
            if function in _MULTIPLICATIONS:
                return self._then("mul", other, factors=(*earlier, last * other))
            if function in _DIVISIONS:
                return self._then("div", other, factors=(*earlier, last / other))
        return None

    def _as_matrix(self, shape: tuple[Any, ...]) -> "Logits | None":
        # torch.compile hands the input of nn.CrossEntropyLoss on without asking it.
        if torch.compiler.is_compiling():
            self.call.during.note_logits("it is compiled, and reshapes them for a loss of its own")
            return None
        if any(type(size) is not int for size in shape):
            return None
        rows, classes = math.prod(self.call.shape[:-1]), self.call.shape[-1]
        if shape not in ((-1, classes), (rows, classes), (rows, -1)):
            return None
        return Logits.of(self.call, self.dtype, (*self.steps, ("view", shape)), self.factors, self)

    def _plus(self, other: Tensor) -> "Logits | None":
        """An adapter's term, or a bias that is kept apart, as BART's."""
        shape = self.call.shape
        if not self.is_just_the_layer() or other.device != self.device:
            return None
        if isinstance(other, Logits):
            if len(other.factors) > 1 or not other._is_untouched() or other.shape != shape:
                return None
            call = self.call.plus(other.call.times(other.factors[0]))
        elif other.shape in (shape[-1:], (1, shape[-1])) and other.ndim <= len(shape):
            call = self.call.plus([other.reshape(-1)])
        else:
            return None
        return Logits.of(call)._in_type(torch.promote_types(self.dtype, other.dtype))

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
        if not self._is_untouched() or (outer and outer[0] <= 0):
            return sf.cross_entropy(self.make(), target, dim=-1, **options)
        options |= {"scale": inner * outer[0], "softcap": outer[0]} if outer else {"scale": inner}
        options |= {"max_workspace": self.call.during.settings.max_workspace}
        x, weight, *bias = self.call.joined(self.call.operands)
        self.call.is_bypassed = True
        rows = target.reshape(self.call.shape[:-1])
        loss = sf.linear_cross_entropy(
            x, weight, rows, *bias, frozen_features=self.call.frozen, **options
        )
        return loss.reshape(target.shape) if loss.ndim > 0 else loss

    def _as_in_torch(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """`F.cross_entropy`, which masked and encoder-decoder models call themselves."""
        is_usual = self.ndim == 2 and target.shape == self.shape[:1]
        if not is_usual or size_average is not None or reduce is not None:
            return None
        options = self.call.during.loss_options(label_smoothing)
        loss = self.cross_entropy(
            target, class_weight=weight, ignore_index=ignore_index, reduction=reduction, **options
        )
        return loss if self.call.is_autocast else loss.to(self.dtype)

    def _is_untouched(self) -> bool:
        is_own = self.made is None and not self.hooks
        return is_own and (self.viewed is None or self.viewed._is_untouched())

    def _in_type(self, dtype: torch.dtype) -> "Logits":
        if dtype == self.dtype:
            return self
        return Logits.of(self.call, dtype, (*self.steps, ("to", (dtype,))), self.factors)

    def _then(self, method: str, *arguments: Any, factors: tuple[float, ...] = ()) -> "Logits":
        steps = (*self.steps, (method, arguments))
        return Logits.of(self.call, self.dtype, steps, factors or self.factors)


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
        ctx: Any,
        call: HeadCall,
        steps: tuple[Step, ...],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        *operands: Tensor,
    ) -> Tensor:
        ctx.call, ctx.steps = call, steps
        ctx.set_materialize_grads(False)
        return Tensor._make_subclass(_EagerLogits, placeholder(shape, dtype, call.device))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        operands = [each.detach().requires_grad_() for each in ctx.call.operands]
        if gradient is None:
            return (None,) * (4 + len(operands))
        with torch.enable_grad():
            logits = _after(ctx.steps, ctx.call.run(operands))
        return None, None, None, None, *torch.autograd.grad(logits, operands, gradient)


def _after(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    for method, arguments in steps:
        logits = getattr(logits, method)(*arguments)
    return logits


def _is_in_autograd_function() -> bool:
    """Its `forward` turns forward-mode gradients off, which `no_grad` does not."""
    if torch.compiler.is_compiling():
        return False
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
