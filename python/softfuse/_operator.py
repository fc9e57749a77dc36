"""An operation's declaration, from which every framework's support for it follows.

Its arguments and their types come from its binding in C++. A call's values travel by name, in a
dictionary where a missing name means the same as None. The first operand is always called "x".
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from softfuse import _native

Given: TypeAlias = dict[str, Any]
Order: TypeAlias = Literal["rows", "heads", "same"]

PER_ROW = ("temperature", "top_k", "top_p", "min_p", "seed", "position")
# To a kernel, the array has the name with an "s".
NUMBER_OR_ARRAY = (*PER_ROW, "k_scale", "v_scale")

REDUCED = "reduced"  # As a result's type: float64 for float64 operands, and otherwise float32.


class Result(NamedTuple):
    """An array to allocate. It gets the device of the argument `like`, by default the first."""

    shape: Sequence[Any] | None = None  # By default that argument's...
    dtype: str | None = None  # ...and so is this.
    # Where a framework has strides: row-major; with heads inside positions if that argument's are;
    # or with all axes in that argument's order.
    order: Order = "rows"
    like: str | None = None


class Product(NamedTuple):
    """A matrix product in the forward pass, with the names of its operands."""

    terms: Any  # Multiply-adds.
    left: str | None  # None for the probabilities.
    right: str


# In Python and not in C++, because a compiler's sizes may be symbolic. The flag asks for the
# results that only a backward pass needs too. Those that are left out are not computed.
Shapes: TypeAlias = Callable[[Given, bool], Mapping[str, Result]]


class Kernel:
    """The forward or the backward pass of an operation."""

    def __init__(
        self,
        name: str,
        types: dict[str, str],
        results: Sequence[str],
        shapes: Shapes,
        first: str,
        added: Sequence[str],
    ) -> None:
        self.name = name
        # Of its arguments, by name. The added ones come last.
        self.types = {each: types[each] for each in sorted(types, key=added.__contains__)}
        self.added = added
        self.results = tuple(results)
        self.shapes = shapes
        self.first = first
        self.is_backward = "wanted" in types

    def computed(self, results: Sequence[Any]) -> Given:
        """By name."""
        pairs = zip(self.results, results, strict=True)
        return {name: result for name, result in pairs if result is not None}

    def differentiated(self, wanted: int) -> list[str]:
        """The arguments whose gradients a backward pass gives for those bits, one a result."""
        names = enumerate(self.results)
        return [name.removeprefix("grad_") for bit, name in names if wanted >> bit & 1]


OPERATORS: dict[str, "Operator"] = {}


@dataclass(eq=False)
class Operator:
    """Creating one registers it."""

    name: str
    shapes: Shapes
    # The results that the backward pass takes beside all arguments.
    keeps: tuple[str, ...] = ()
    # What error messages call an argument, where the public function has another name for it.
    labels: Mapping[str, str] = field(default_factory=dict)
    # Optional arguments that came after a release, whose exported programs do not pass them.
    added: tuple[str, ...] = ()
    # Of the gradients that need not be row-major.
    gradient_orders: Mapping[str, Order] = field(default_factory=dict)
    in_place: bool = False  # Whether `out` may be `x`.
    # (name, given): raises for sizes from which no result can be allocated. C++ checks the rest.
    check: Callable[[str, Given], None] | None = None
    # (given, the type of PyTorch's autocast): arguments to replace.
    autocast: Callable[[Given, Any], Given] | None = None
    # (given, the arguments whose gradients will be wanted, whether on CUDA): arguments to replace.
    before_backward: Callable[[Given, Collection[str], bool], Given] | None = None
    # (given and the results, the same arguments): what the backward pass takes in place of these.
    keeps_instead: Callable[[Given, Collection[str]], Given] | None = None
    # (given): for counters of flops.
    products: Callable[[Given], Sequence[Product]] | None = None
    # The public function as separate array operations. See _steps.py.
    steps: Callable[..., Any] = field(kw_only=True)
    # (sizes): its typical positional arguments. See _ops/examples.py. A merge has none.
    example: Callable[[Any], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        fields: dict[str, dict[str, str]] = {}
        for name, role, kind in _native.fields(self.name):
            fields.setdefault(str(role), {})[str(name)] = str(kind)
        arguments, results = fields["argument"], fields["result"]
        first = next(iter(arguments))
        self._upstream = fields.get("upstream", {})
        self.has_backward = len(self._upstream) > 0
        self.number_or_array = [name for name in NUMBER_OR_ARRAY if f"{name}s" in arguments]
        self.caches = [name for name, kind in arguments.items() if kind == "cache"]
        self.draws = "seeds" in arguments
        kept = {name: results[name].removesuffix("?") + "?" for name in self.keeps}
        self.forward = Kernel(self.name, arguments, list(results), self.shapes, first, self.added)
        self.backward = Kernel(
            f"{self.name}_backward",
            arguments | kept | self._upstream | fields["backward"],
            list(fields.get("gradient", ())),
            self._gradient_shapes,
            first,
            self.added,
        )
        self.differentiable_arguments = self.backward.differentiated(-1)
        self.differentiable_results = [name.removeprefix("grad_") for name in self._upstream]
        OPERATORS[self.name] = self

    def lacks_seed(self, given: Given) -> bool:
        """For a draw of tokens, which needs none if it is greedy."""
        temperature = given.get("temperature")
        is_greedy = isinstance(temperature, (int, float)) and temperature == 0
        return self.draws and given["seed"] is None and not is_greedy

    def require_differentiable(self, wanted: Collection[str], instead: str) -> None:
        for name in wanted:
            if name not in self.differentiable_arguments:
                label = name[:-1] if name[:-1] in self.number_or_array else name
                raise ValueError(
                    f"{self.name}: {label} needs a gradient, which softfuse does not compute; "
                    f"expected {instead}"
                )

    def kept(self, given: Given, results: Given, wanted: Collection[str]) -> Given:
        """For the gradients of the arguments in `wanted`. `results` has the computed ones."""
        kept = given | {name: results[name] for name in self.keeps if name in results}
        return kept | self.keeps_instead(given | results, wanted) if self.keeps_instead else kept

    def backward_arguments(
        self, kept: Given, grads: Given, wanted: Collection[str], zeros_like: Callable[[Any], Any]
    ) -> Given:
        """`grads` has the gradient of at least one result, by that result's name."""
        arguments = dict(kept)
        for result, (name, kind) in zip(
            self.differentiable_results, self._upstream.items(), strict=True
        ):
            if result in grads:
                arguments[name] = grads[result]
            elif not kind.endswith("?"):
                arguments[name] = zeros_like(kept.get(result, next(iter(grads.values()))))
        return arguments | {"wanted": self.wanted_bits(wanted)}

    def wanted_bits(self, wanted: Collection[str]) -> int:
        names = enumerate(self.differentiable_arguments)
        return sum([1 << bit for bit, name in names if name in wanted])

    def _gradient_shapes(self, given: Given, saves: bool) -> dict[str, Result]:
        # Where the result stands in for `x`, `dtype` is the type of `x`.
        of_x = given["dtype"] if given.get("from_output") else None
        return {
            f"grad_{name}": Result(
                None, of_x if name == "x" else None, self.gradient_orders.get(name, "rows"), name
            )
            for name in self.backward.differentiated(given["wanted"])
        }
