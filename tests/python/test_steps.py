"""What follows from each operation's declaration: its plain steps, and its rows in the commands."""

import numpy as np
import pytest

import softfuse as sf
from reference import kept_by_dropout
from softfuse._operator import OPERATORS
from softfuse._ops.examples import Sizes, draw
from softfuse.bench.operations import FUNCTIONS
from softfuse.bench.trials import as_tuple
from softfuse.cli import main

MERGES = {"merge_states", "merge_outputs"}
DRAWS = {"sample", "linear_sample", "verify_draft"}  # These have tests of their own.
NAMES = sorted(OPERATORS.keys() & {*sf.__all__} - MERGES - DRAWS)
SWITCHES = {"entropy", "predictions", "return_state", "renormalize"}
SIZES = Sizes((2, 6, 9), k=3, width=4, key_heads=1, features=5)


def example(name):
    arguments = draw(OPERATORS[name].example(SIZES), np.random.default_rng(0))
    return [each.astype(float) if is_float(each) else each for each in arguments]


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def along_the_last(name):
    return {"dim": -1} if "dim" in FUNCTIONS[name].parameters else {}


def as_tensors(values, device="cpu"):
    torch = pytest.importorskip("torch")
    return [
        torch.tensor(each, device=device, requires_grad=is_float(each))
        if isinstance(each, np.ndarray)
        else each
        for each in values
    ]


def every_option(name):
    """The first matrix has empty rows."""
    generator = np.random.default_rng(1)
    options = {
        "scale": 0.5,
        "softcap": 6.0,
        "temperature": generator.uniform(0.5, 2, (2, 6)),
        "mask": generator.normal(size=(6, 9)),
        "lengths": np.array([[5], [11]]),
        "causal": "lower_right",
        "window": (5, None),
        "piece": (1, 12),
    }
    if FUNCTIONS[name].is_loss:
        del options["piece"]
    has_dropout = "dropout" in FUNCTIONS[name].parameters
    return options | ({"dropout": 0.25, "seed": 2**63 + 5} if has_dropout else {})


def assert_same(results, expected):
    for own, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        if isinstance(own, tuple):
            assert_same(own, wanted)
        else:
            own = own.detach() if hasattr(own, "detach") else own
            np.testing.assert_allclose(own, wanted, rtol=1e-12, atol=1e-13, strict=True)


def test_every_public_function_is_declared_and_has_its_row():
    others = {"get_num_threads", "set_num_threads"}
    assert {name for name in sf.__all__ if name.islower()} - others == {*NAMES, *MERGES, *DRAWS}
    # The tests of demo and bench go through these rows.
    assert {*FUNCTIONS, "verify_draft"} == {*NAMES, *DRAWS}
    assert all(operation.passes > 0 for operation in FUNCTIONS.values())


@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_results_match_the_steps_in_numpy(name, has_options):
    options = along_the_last(name) | (every_option(name) if has_options else {})
    for switch in FUNCTIONS[name].parameters.keys() & SWITCHES:
        options[switch] = has_options
    if "reduction" in FUNCTIONS[name].parameters and has_options:
        options["reduction"] = "none"
    arguments = example(name)
    with np.errstate(divide="ignore", invalid="ignore"):
        expected = OPERATORS[name].steps(*arguments, **options)
    assert_same(getattr(sf, name)(*arguments, **options), expected)


@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients_match_the_steps(best_device, name, has_options):
    from unfused import assert_accurate

    options = along_the_last(name)
    if has_options:  # Those that hide nothing, since a hidden target has an infinite loss.
        given = every_option(name)
        keys = given.keys() - {"lengths", "causal", "window"}
        options |= zip(keys, as_tensors(map(given.get, keys), best_device), strict=True)
    arguments = as_tensors(example(name), best_device)
    if FUNCTIONS[name].has_teacher:
        named = dict(zip(FUNCTIONS[name].inputs, arguments, strict=True)) | options
        for key in named.keys() & {"mask", "temperature", "teacher", "teacher_x", "teacher_weight"}:
            named[key].requires_grad_(False)
    assert_accurate(name, *arguments, **options)


@pytest.mark.parametrize("style", ["exact", "usual", "naive"])
@pytest.mark.parametrize("name", NAMES)
def test_the_styles_agree_on_tensors(name, style):
    options = along_the_last(name) | {"scale": 0.5, "softcap": 6.0}
    results = OPERATORS[name].steps(*as_tensors(example(name)), style=style, **options)
    assert_same(results, getattr(sf, name)(*example(name), **options))


def test_the_usual_style_adds_no_pass_to_the_benchmarks_baseline():
    torch = pytest.importorskip("torch")
    a, v, mask = (torch.ones(shape) for shape in ((2, 6, 9), (2, 9, 4), (6, 9)))
    options = {"scale": 0.5, "mask": mask, "causal": "upper_left", "style": "usual"}

    class Passes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.shape == a.shape:
                names.append(function.__name__)
            return result

    names = []
    with Passes():
        OPERATORS["softmax_matmul"].steps(a, v, **options)
    assert names == ["mul", "add", "where", "softmax"]


@pytest.mark.parametrize("dim", [-1, 0, (0, 2)])
def test_the_steps_drop_the_references_entries(dim):
    x, start, seed = np.zeros((3, 4, 21)), 2**36 + 3, 2**64 - 7
    expected = kept_by_dropout(x.shape, dim, 0.3, seed, start)
    for array in (x, *as_tensors([x])):
        options = {"dropout": 0.3, "seed": seed, "piece": (start, 2**40)}
        np.testing.assert_array_equal(
            OPERATORS["softmax"].steps(array, dim, **options) != 0, expected
        )


def test_the_merges_match_their_steps():
    torch = pytest.importorskip("torch")
    a, v = as_tensors(example("softmax_matmul"))
    lengths = torch.tensor([[3], [9]])  # The first matrix's second piece is empty.
    parts = [
        sf.softmax_matmul(
            a[..., cut], v[:, cut], piece=(cut.start, 9), lengths=lengths, return_state=True
        )
        for cut in (slice(0, 4), slice(4, 9))
    ]

    def evaluate(merge_outputs, merge_states, logsumexp):
        out, state = merge_outputs(parts)
        total = logsumexp(merge_states([each for _, each in parts]))
        loss = out.square().sum() + (total * state.sum).sum()
        return out, *state, total, *torch.autograd.grad(loss, (a, v), retain_graph=True)

    steps = (OPERATORS[name].steps for name in ("merge_outputs", "merge_states", "state_logsumexp"))
    torch.testing.assert_close(
        evaluate(sf.merge_outputs, sf.merge_states, lambda state: state.logsumexp), evaluate(*steps)
    )


@pytest.mark.parametrize("name", NAMES)
def test_run_takes_the_examples_arguments(name, tmp_path):
    arguments, inputs, output = example(name), tmp_path / "in.npz", tmp_path / "out.npz"
    named = dict(zip(OPERATORS[name].example(SIZES), arguments, strict=True))
    arrays = {key: each for key, each in named.items() if isinstance(each, np.ndarray)}
    np.savez(inputs, **arrays)
    flags = [f"--{key}={each}" for key, each in named.items() if key not in arrays]
    flags += ["--dim=-1"] * FUNCTIONS[name].any_axis
    files = [f"{inputs}:{key}" for key in arrays]
    assert main(["run", name, *files, *flags, "-o", str(output), "--device", "cpu"]) == 0
    with np.load(output) as results:
        assert_same(tuple(results.values()), getattr(sf, name)(*arguments, **along_the_last(name)))
