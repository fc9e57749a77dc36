"""PyTorch tensors, on the CPU and on CUDA."""

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")


@pytest.fixture
def x(best_device):
    return torch.randn(6, 50, generator=torch.Generator().manual_seed(0)).to(best_device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("operation", ["softmax", "log_softmax", "logsumexp"])
def test_results_are_tensors_like_torchs(x, dtype, operation):
    x = x.to(dtype)
    for view in (x, x.T, x[1:, 3::2], x[0].expand(3, 50), x[:0]):
        result = getattr(sf, operation)(view)
        expected = getattr(torch, operation)(view.double(), -1)
        narrow = operation == "logsumexp" and dtype.itemsize == 2
        torch.testing.assert_close(result, expected.to(torch.float32 if narrow else dtype))
        assert result.is_contiguous()


def test_options_and_states_are_tensors_or_numbers(x):
    temperature = torch.linspace(1, 2, 6, device=x.device)
    pieces = [sf.softmax_state(piece, temperature=temperature) for piece in x.split(20, 1)]
    state = sf.merge_states([sf.SoftmaxState(-torch.inf, 0), *pieces])
    torch.testing.assert_close(state.logsumexp, (x / temperature[:, None]).logsumexp(-1))
    result = sf.softmax(x, state=state, temperature=temperature.tolist(), dtype=torch.float16)
    torch.testing.assert_close(result, (x / temperature[:, None]).softmax(-1).half())


def test_a_gradient_that_cannot_be_computed_is_refused(x):
    weight = torch.nn.Parameter(x.clone())
    for name, call in [
        ("out", lambda: sf.softmax(x, out=weight)),
        ("an input", lambda: sf.softmax(weight, out=x)),
        ("an input", lambda: sf.softmax(x, mask=weight, out=x)),
        ("class_weight", lambda: sf.cross_entropy(x, x.argmax(1), class_weight=weight[0])),
    ]:
        with pytest.raises(ValueError, match=f"{name} needs a gradient"):
            call()
    with torch.no_grad():
        torch.testing.assert_close(sf.softmax(weight, out=x), weight.softmax(-1))


def test_vmap_hides_no_gradient_of_class_weights(x):
    def loss(x, weight):
        return sf.cross_entropy(x, x.argmin(), class_weight=weight, reduction="sum")

    with pytest.raises(ValueError, match="class_weight needs a gradient"):
        torch.vmap(loss)(x, x.abs().requires_grad_()).sum().backward()


def test_a_compiled_call_follows_a_python_temperature(x):
    compiled = torch.compile(lambda t: sf.softmax(x, temperature=t), backend="aot_eager")
    for temperature in (0.5, 0.7, 2.0):
        torch.testing.assert_close(compiled(temperature), (x / temperature).softmax(-1))


def test_autograd_notices_that_out_was_overwritten(x):
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    sf.softmax(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(x):
    with torch.inference_mode():
        y = x.clone()
        torch.testing.assert_close(sf.softmax(y, out=y), x.softmax(-1))
    with pytest.raises(ValueError, match="out was made in inference mode"):
        sf.softmax(x, out=y)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, made: sf.softmax(x, mask=made(x > -1)),
        lambda x, made: torch.vmap(lambda x, keep: sf.softmax(x, mask=keep))(x, made(x > -1)),
        lambda x, made: sf.log_softmax(x, temperature=made(x[:, 0].abs())),
        lambda x, made: sf.softmax(x, dropout=0.5, seed=made(x.argmax())),
        lambda x, made: sf.logsumexp(x, lengths=made(x.argmax(1) + 1)),
        lambda x, made: sf.cross_entropy(x, made(x.argmin(1)), class_weight=made(x[0].abs())),
        lambda x, made: sf.cross_entropy(x, made(x.softmax(-1).flip(0))),
        lambda x, made: sf.attention(x, x, x, mask=made(x[:, :6] > 0)),
        lambda x, made: sf.linear_cross_entropy(made(x), x, made(x[:, :6].argmin(1))),
    ],
)
def test_tensors_from_inference_mode_serve_in_training(x, step):
    made = []

    def in_inference_mode(tensor):
        with torch.inference_mode():
            made.append(tensor.clone())
        return made[-1]

    x.requires_grad_()
    expected = torch.autograd.grad(step(x, torch.detach).sin().sum(), x)
    loss = step(x, in_inference_mode).sin().sum()
    with torch.inference_mode():  # Autograd cannot see this.
        for each in made:
            each.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected, rtol=0, atol=0)


def test_an_expanded_mask_from_inference_mode_stays_small(x):
    with torch.inference_mode():
        mask = (x[0] > 0).expand_as(x)
    result = sf.softmax(x.requires_grad_(), mask=mask)
    [saved] = [each for each in result.grad_fn.saved_tensors if each.dtype == torch.bool]
    assert saved.equal(mask)
    assert saved.untyped_storage().nbytes() == 50


@pytest.mark.parametrize("changed", ["result", "mask", "temperature"])
@pytest.mark.parametrize("operation", [sf.softmax_matmul, sf.linear_softmax])
def test_a_change_before_the_backward_pass_is_an_error(x, operation, changed):
    square = x[:, :6].clone().requires_grad_()
    given = {"mask": square > 0, "temperature": x.new_tensor(2.0)}
    result = operation(square, square, **given)
    given.get(changed, result).fill_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_lazily_negated_view_keeps_its_sign(x):
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(sf.softmax(negated), (-x).softmax(-1))


def test_tensors_that_cannot_be_read(x):
    with pytest.raises(TypeError, match=r"softmax: x has type torch\.int64"):
        sf.softmax(x.long())
    with pytest.raises(TypeError, match="softmax: x is sparse"):
        sf.softmax(x.to_sparse())
    with pytest.raises(
        TypeError, match=r"out is of type numpy\.ndarray; expected a PyTorch tensor"
    ):
        sf.softmax(x, out=x.cpu().numpy())
    with pytest.raises(ValueError, match="its elements may overlap"):
        sf.softmax(x, out=torch.empty_like(x[0]).expand_as(x))


@pytest.mark.parametrize("dim", [2, 2**31, 2**63, -(2**70)])
def test_a_bad_dim_gets_one_error_with_or_without_options(dim):
    errors = set()
    for options in ({}, {"scale": 2.0}):
        with pytest.raises((IndexError, ValueError), match="softmax: dim") as error:
            sf.softmax(torch.zeros(3, 20), dim, **options)
        errors.add((error.type, str(error.value)))
    assert len(errors) == 1


def test_a_tensor_at_an_odd_address():
    x = torch.frombuffer(bytearray(25), dtype=torch.float32, offset=1).view(2, 3)
    x.copy_(torch.arange(6).view(2, 3))
    assert torch.equal(sf.softmax(x), sf.softmax(x.clone()))
    with pytest.raises(ValueError, match="softmax: out is misaligned"):
        sf.softmax(x.clone(), out=x)
