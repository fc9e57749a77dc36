"""PyTorch's own samples for the operations that it shares with softfuse."""

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest", reason="PyTorch's samples need it")


def cross_entropy(x, target, weight=None, **options):
    dim = min(x.ndim - 1, 1)
    return sf.cross_entropy(x, target, dim=dim, class_weight=weight, **options)


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, enable_gqa=False):
    return sf.attention(q, k, v, mask=attn_mask, causal=is_causal and "upper_left")


def without_dropout(sample):
    """Each library has its own generator."""
    if "dropout_p" in sample.kwargs:
        sample.kwargs["dropout_p"] = 0.0
    return sample


OURS = {
    "softmax": lambda x, dim, dtype=None: sf.softmax(x, dim, dtype=dtype),
    "log_softmax": lambda x, dim, dtype=None: sf.log_softmax(x, dim, dtype=dtype),
    "logsumexp": lambda x, dim, keepdim=False: sf.logsumexp(x, dim, keepdim=keepdim),
    "nn.functional.cross_entropy": cross_entropy,
    "nn.functional.scaled_dot_product_attention": attention,
}


def exact(value):
    is_float = torch.is_tensor(value) and value.is_floating_point()
    return value.detach().double().requires_grad_(value.requires_grad) if is_float else value


def evaluate(function, operands, options, upstream):
    output = function(*operands, **options)
    leaves = [each for each in operands if getattr(each, "requires_grad", False)]
    return output, *torch.autograd.grad(output, leaves, upstream.to(output))


def assert_within_product_bound(function, given, options, upstream, ours):
    """Twice the unfused steps' error, for scores within 4 eps of the exact ones."""
    eps = torch.finfo(given[0].dtype).eps
    q, *others = map(exact, given)
    wide_options = {key: exact(value) for key, value in options.items()}
    moved = [q * (1 + 4 * eps * torch.randn_like(q).sign()) for _ in range(4)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        peers = evaluate(function, given, options, upstream)
        theirs = [evaluate(function, [x, *others], wide_options, upstream) for x in (q, *moved)]
    for own, peer, expected, *nearby in zip(ours, peers, *theirs, strict=True):
        assert own.shape == expected.shape
        bound = max(2 * (peer - expected).norm(), 8 * eps * expected.norm())
        assert (own - expected).norm() <= bound + max((x - expected).norm() for x in nearby)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str
)
@pytest.mark.parametrize("name", OURS)
def test_results_and_gradients(best_device, name, dtype):
    # Importing it takes seconds, and freezes torch.backends' flags.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    samples = [
        (info, without_dropout(sample))
        for info in op_db
        if info.name == name
        for sample in info.sample_inputs(best_device, dtype, requires_grad=True)
    ]
    assert len(samples) >= 5
    # In float64, the error is the reference's: it rounds logsumexp before it subtracts that.
    tolerance = 8 * torch.finfo(dtype).eps * (64 if dtype == torch.float64 else 1)
    for info, sample in samples:
        given = [sample.input, *sample.args]
        upstream = torch.rand_like(OURS[name](*given, **sample.kwargs))
        ours = evaluate(OURS[name], given, sample.kwargs, upstream)
        if OURS[name] is attention and dtype == torch.float32:
            assert_within_product_bound(info.op, given, sample.kwargs, upstream, ours)
            continue
        wide_options = {key: exact(value) for key, value in sample.kwargs.items()}
        theirs = evaluate(info.op, list(map(exact, given)), wide_options, upstream)
        for own, other in zip(ours, theirs, strict=True):
            size = float(other.detach().nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0
            torch.testing.assert_close(
                own.double(), other, rtol=tolerance, atol=tolerance * max(size, 1), equal_nan=True
            )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["Softmax", "LogSoftmax", "CrossEntropyLoss", "LinearCrossEntropyLoss"]
)
def test_modules_and_their_second_derivatives(best_device, name):
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_modules import module_db

    infos = [each for each in module_db if each.module_cls.__name__ == name]
    if not infos:
        pytest.skip(f"this PyTorch has no {name}")
    [info] = infos
    options = {"device": best_device, "dtype": torch.float64, "requires_grad": True}
    samples = list(info.module_inputs_func(info, training=True, **options))
    assert len(samples) >= 3
    for sample in samples:
        made, given = sample.constructor_input, sample.forward_input
        own, peer = (
            each(*made.args, **made.kwargs).to(best_device, torch.float64)
            for each in (getattr(sf.nn, name), info.module_cls)
        )
        own.load_state_dict(peer.state_dict())
        torch.testing.assert_close(own(*given.args), peer(*given.args), equal_nan=True)
        assert torch.autograd.gradgradcheck(
            lambda *x, own=own: own(*x).nan_to_num(), given.args, fast_mode=True
        )
