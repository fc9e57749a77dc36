"""The linear operations and their gradients, against float64: sizes, layouts and options."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import softfuse as sf
from backends import sized

torch = pytest.importorskip("torch")

import unfused  # noqa: E402
from unfused import around, assert_accurate, layer, option_sets, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def check(x, weight, bias=None, **options):
    assert_accurate("linear_softmax", x, weight, bias, **options)


def check_choice(x, weight, k, bias=None, **options):
    """The values and gradients, and that no entry was passed over for a worse one."""
    assert_accurate("linear_softmax_topk", x, weight, k, bias, **options)
    indices = sf.linear_softmax_topk(x, weight, k, bias, **options).indices
    assert (indices.sort().values.diff() > 0).all()
    wide = [None if each is None else each.detach().double() for each in (x, weight, bias)]
    logits = unfused.logits(*wide, options.get("residual"))
    others = options.keys() - {"residual", "log", "renormalize"}
    scores = unfused.scores(logits, **{name: options[name] for name in others})[0].detach()
    torch.testing.assert_close(scores.gather(-1, indices), scores.topk(k).values, rtol=0, atol=2e-5)


def check_all(x, weight, bias=None, **options):
    check(x, weight, bias, **options)
    options = {name: value for name, value in options.items() if name not in ("dropout", "seed")}
    assert_accurate("linear_log_softmax", x, weight, bias, **options)
    check_choice(x, weight, min(5, len(weight)), bias, **options)


def transposed(matrix):
    return matrix.detach().T.contiguous().T.requires_grad_()


@every_type
def test_rows_around_every_tile_edge(device, dtype):
    for rows in [1, 2, 4, 5, *around(8, 16, 48, 64, 128, 192, 256), 520]:
        x, weight, bias = layer(device, dtype, rows, 72, 264)
        check_all(x, weight, bias)
        check(x, transposed(weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("rows", "classes"), [(20, 40), (190, 192), (130, 500), (250, 700), (256, 1000), (300, 1200)]
)
def test_clusters_of_any_size_share_out_the_features(best_device, dtype, rows, classes):
    x, weight, bias = layer(best_device, dtype, rows, 1672, classes)
    check_all(x, weight, bias)
    check(x, transposed(weight), softcap=9.0)


@pytest.mark.parametrize(("rows", "features"), [(3, 24), (9, 24), (6, 768)])
def test_a_few_float32_rows_meet_the_bound_for_many_inputs(device, rows, features):
    _, weight, bias = layer(device, torch.float32, rows, features, 500)
    for seed in range(20):
        check(randn((rows, features), device, seed=100 + seed, spread=1), weight, bias)


@pytest.mark.parametrize("features", [193, 200, 256])
def test_features_that_a_library_adds_up_in_halves(device, features):
    _, weight, bias = layer(device, torch.float32, 64, features, 256)
    for seed in range(10):
        check(randn((64, features), device, seed=100 + seed, spread=1.5), weight, bias)


@every_type
def test_features_around_every_tile_edge(device, dtype):
    for features in [1, 2, 3, *around(8, 32, 64, 256, 1024), 136, 600]:
        for rows in (3, 70):
            x, weight, bias = layer(device, dtype, rows, features, 40)
            check(x, weight, bias)
            check(x, transposed(weight), bias)


@every_type
def test_classes_around_every_tile_edge(device, dtype):
    for classes in [2, 3, 10, *around(8, 16, 32, 64, 128, 256, 512, 1024, 2048), 1000]:
        for rows in (3, 130):
            x, weight, bias = layer(device, dtype, rows, 24, classes)
            check_all(x, weight, bias)
            check(x, transposed(weight), bias)


@every_type
@pytest.mark.parametrize(
    ("rows", "features", "classes"),
    [
        (1, 64, 50_257),
        (33, 64, 20_000),
        (20_000, 16, 10),
        (520, 40, 1030),
        (256, 264, 4099),
        (260, 67, 301),
        (40, 6000, 70),
    ],
)
def test_work_that_is_split_or_takes_turns(device, dtype, rows, features, classes):
    x, weight, bias = layer(device, dtype, rows, features, classes)
    check_all(x, weight, bias)
    check(x, transposed(weight), bias)


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("classes", [100, 200, 500, 700, 1000, 1030, 2001])
def test_blocks_and_clusters_that_take_many_tiles(device, dtype, classes):
    if device.type == "cpu":
        pytest.skip("the CPU's tiles do not change with so many rows")
    x, weight, bias = layer(device, dtype, 2**24 // classes, 72, classes)
    check_all(x, weight, bias)
    check_all(x, transposed(weight), bias, dropout=0.2, seed=1, softcap=20.0)


@pytest.mark.parametrize("dtype", TYPES[:3], ids=str)
@pytest.mark.parametrize("classes", [10, 50, 64, 100, 256, 1000, 2001])
def test_many_tiles_into_an_out_of_any_pitch_and_address(device, dtype, classes):
    if device.type == "cpu":
        pytest.skip("the CPU's tiles do not change with so many rows")
    rows = 40_001
    for features in (24, 328):
        x, weight, bias = (each.detach() for each in layer(device, dtype, rows, features, classes))
        exact = unfused.linear_softmax(x.double(), weight.double(), bias.double())
        for offset, gap in [(0, 0), (1, 0), (8, 8), (5, 3)]:
            whole = x.new_full((offset + rows * (classes + gap) + 8,), 7)
            out = whole[offset:].as_strided((rows, classes), (classes + gap, 1))
            sf.linear_softmax(x, weight, bias, out=out)
            rtol = torch.finfo(dtype).eps + 1e-4
            torch.testing.assert_close(out.double(), exact, rtol=rtol, atol=2e-7)
            out.fill_(7)
            assert (whole == 7).all()


@pytest.mark.parametrize("rows", [1, 20, 32])
def test_few_rows_choose_while_a_deep_weight_streams(device, rows):
    if device.type == "cpu":
        pytest.skip("the CPU's tiles do not change with so large a weight")
    x, weight, bias = layer(device, torch.bfloat16, rows, 2048, 60_001)
    for k in (1, 50, 100, 300):
        check_choice(x, weight, k, bias)


@pytest.mark.parametrize("dtype", TYPES[:3], ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(1, 256), (256, 256), (130, 61)])
def test_few_tiles_of_many_features(device, dtype, rows, classes):
    x, weight, bias = layer(device, dtype, rows, sized(device, gpu=2624, cpu=328), classes)
    check_all(x, weight)
    check_all(x, weight, bias, residual=randn((rows, classes), device, dtype), softcap=5.0)
    check(x, weight, bias, dropout=0.2, seed=1)


@pytest.mark.parametrize(("rows", "classes"), [(128, 100), (256, 256), (300, 260), (130, 61)])
def test_copies_of_one_class_tie(device, rows, classes):
    x, weight, _ = layer(device, torch.bfloat16, rows, 4096, 1)
    indices = sf.linear_softmax_topk(x, weight.repeat(classes, 1), 2).indices
    assert indices.tolist() == [[0, 1]] * rows


@pytest.mark.parametrize("dtype", TYPES[:3], ids=str)
def test_a_transposed_x_that_many_classes_use(device, dtype):
    x, weight, target, bias = unfused.head(device, dtype, 200, 72, 300)
    check_all(transposed(x), weight, bias)
    assert_accurate("linear_cross_entropy", transposed(x), weight, target, bias, reduction="sum")


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize(("rows", "classes"), [(9000, 200), (4104, 1000), (2312, 1176)])
def test_a_transposed_x_of_many_rows(cuda, dtype, rows, classes):
    x, weight, bias = layer("cuda", dtype, rows, 136, classes)
    check_all(transposed(x), weight, bias)
    check(transposed(x), transposed(weight), bias)


@pytest.mark.parametrize("dtype", TYPES[::2], ids=str)
def test_a_small_weight_whose_rows_straddle_cache_lines(cuda, dtype):
    x, weight, bias = layer("cuda", dtype, 8200, 520, 744)
    check_all(x, weight, bias)
    check_all(x, transposed(weight), bias)


@pytest.mark.parametrize("dtype", TYPES[::2], ids=str)
def test_choices_from_stripes_of_logits(cuda, dtype):
    rows, classes = 8501, 2004
    x, weight, bias = layer("cuda", dtype, rows, 24, classes)
    each = torch.arange(rows, device="cuda")
    terms = randn((rows, classes), "cuda", dtype, seed=4, grad=False)
    check_choice(x, weight, 50, bias, residual=terms, temperature=1 + each / rows)
    check_choice(x, weight, 3, mask=terms > -1, lengths=classes - each % 1000)
    check_choice(x, weight, 50, causal="upper_left")  # Which has no stripes, and keeps lists.


@every_type
def test_a_row_of_thousands_of_tiles(device, dtype):
    check_all(*layer(device, dtype, 2, 8, 300_001))


@every_type
@pytest.mark.parametrize(("m", "classes"), [(2, 1301), (70, 50), (140, 328), (16, 8300)])
def test_every_option(device, dtype, m, classes):
    if classes > 8192:
        m = sized(device, gpu=m, cpu=5)
    for options in option_sets(device, dtype, m, classes):
        check_all(*layer(device, dtype, (2, m), 40, classes), **options)


@every_type
@pytest.mark.parametrize("classes", [10, 700])
def test_a_residual_broadcasts(device, dtype, classes):
    for shape in [(3, 40, classes), (40, classes), (3, 1, classes), (classes,)]:
        residual = randn(shape, device, dtype, seed=4)
        check_all(*layer(device, dtype, (3, 40), 24, classes), residual=residual)
    # A row's softmax does not depend on these, so its gradient would be noise but for the cap.
    for shape in [(3, 40, 1), (40, 1)]:
        residual = randn(shape, device, dtype, seed=4)
        check(*layer(device, dtype, (3, 40), 24, classes), residual=residual, softcap=4.0)


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("classes", [10, 1000, 5001])
def test_logits_are_never_rounded_to_16_bits(device, dtype, classes):
    x, weight, _ = layer(device, dtype, 130, 64, classes)
    bias = 1000 + randn((classes,), device, grad=False)
    exact = unfused.logits(x.double(), weight.double(), bias.double()).log_softmax(-1)
    eps = torch.finfo(dtype).eps
    for result, rtol in ((None, eps + 1e-3), (torch.float32, 1e-3)):
        ours = sf.linear_softmax(x, weight, bias, dtype=result)
        assert ours.dtype == (result or dtype)
        torch.testing.assert_close(ours.double(), exact.exp(), rtol=rtol, atol=2e-7)
        logs = sf.linear_log_softmax(x, weight, bias, dtype=result)
        torch.testing.assert_close(logs.double(), exact, rtol=rtol, atol=1e-3)


@pytest.mark.parametrize(("dtype", "result"), list(itertools.permutations(TYPES, 2)), ids=str)
def test_gradients_through_another_result_type(device, dtype, result):
    for classes in (10, 1100):
        leaves = layer(device, dtype, 70, 24, classes)
        wide = [each.detach().double().requires_grad_() for each in leaves]
        upstream = randn((70, classes), device, result, grad=False)
        ours = torch.autograd.grad(sf.linear_softmax(*leaves, dtype=result), leaves, upstream)
        exact = torch.autograd.grad(unfused.linear_softmax(*wide), wide, upstream.double())
        # The float64 reference has the same precision, and its own error.
        floor = torch.finfo(dtype).eps * {2: 2, 4: 8, 8: 512}[dtype.itemsize]
        for own, expected in zip(ours, exact, strict=True):
            assert own.dtype == dtype
            assert (own - expected).norm() <= floor * expected.norm()


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
def test_a_float32_bias_and_residual_beside_16_bit_operands(device, dtype):
    x, weight, _ = layer(device, dtype, 130, 24, 300)
    check_all(x, weight, randn((300,), device), residual=randn((130, 300), device, seed=4))


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_a_float32_residuals_gradient_may_pass_float16s_range(device, size):
    x, weight, _ = layer(device, torch.float16, 64, 8, 5)
    residual, upstream = randn((64, 5), device, seed=4), size * randn((64, 5), device, grad=False)
    ours = sf.linear_log_softmax(x, weight, residual=residual, dtype=torch.float32)
    exact = (x.double() @ weight.double().T + residual).log_softmax(-1).float()
    own, expected = (torch.autograd.grad(each, residual, upstream)[0] for each in (ours, exact))
    assert (own - expected).norm() <= 1e-6 * expected.norm()


@every_type
@pytest.mark.parametrize("rows", [2, 132])
def test_transposed_and_sliced_operands(device, dtype, rows):
    def layouts(array):
        def padded(before, after):
            whole = torch.nn.functional.pad(array, (before, after), value=torch.nan)
            return whole[..., before : before + array.shape[-1]]

        yield from (padded(1, 2), padded(8, 16), array.repeat_interleave(2, -1)[..., ::2])
        if array.ndim > 1:
            yield array.movedim(-1, 0).contiguous().movedim(0, -1)
            yield array.transpose(0, 1).contiguous().transpose(0, 1)
            yield array[:1].expand_as(array)

    arrays = [each.detach() for each in layer(device, dtype, (2, rows), 72, 264)]
    for place, array in enumerate(arrays):
        for other in layouts(array):
            operands = [*arrays[:place], other, *arrays[place + 1 :]]
            leaves = [each.detach().requires_grad_() for each in operands]
            # With equal classes the logits have no slope, and x's gradient is only noise.
            leaves[0].requires_grad_(leaves[1].stride(0) != 0)
            check(*leaves)

    leaves = [each.requires_grad_() for each in arrays]
    for upstream in layouts(randn((2, rows, 264), device, dtype, grad=False)):
        gradients = [
            torch.autograd.grad(sf.linear_softmax(*leaves), leaves, each)
            for each in (upstream, upstream.contiguous())
        ]
        for own, expected in zip(*gradients, strict=True):
            assert (own - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


@every_type
@pytest.mark.parametrize("k", [1, 2, 50, 129, 256, 1000, 2500])
def test_any_k(device, dtype, k):
    for rows, (log, renormalize) in zip(
        (1, 3, 20, 70), itertools.product((False, True), repeat=2), strict=True
    ):
        x, weight, bias = layer(device, dtype, rows, 24, 2500)
        check_choice(x, weight, k, bias, log=log, renormalize=renormalize and k > 1)


@every_type
@pytest.mark.parametrize("k", [2, 7, 16, 17])
def test_a_router_of_few_classes(device, dtype, k):
    flags = itertools.cycle(itertools.product((False, True), repeat=2))
    for classes in [k + 1, *around(32, 64, 128, 256)]:
        log, renormalize = next(flags)
        x, weight, bias = layer(device, dtype, (2, 70), 24, classes)
        check_choice(x, weight, k, bias, log=log, renormalize=renormalize)
        check_choice(x, transposed(weight), k, scale=-0.5)


@pytest.mark.parametrize("rows", [(), (1,), (2, 1, 3)], ids=str)
def test_any_rank(device, rows):
    check_all(*layer(device, torch.float32, rows, 24, 30))


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(TYPES),
    rows=st.integers(8, 300),
    features=st.integers(1, 150),
    classes=st.integers(6, 1500),
    is_transposed=st.booleans(),
)
def test_any_size(device, dtype, rows, features, classes, is_transposed):
    x, weight, bias = layer(device, dtype, rows, features, classes)
    check_all(x, transposed(weight) if is_transposed else weight, bias)


def test_gradcheck(device):
    def call(x, weight, bias, residual, mask, temperature):
        options = {"residual": residual, "mask": mask, "temperature": temperature, "scale": 0.5}
        return (
            sf.linear_softmax(x, weight, bias, residual=residual),
            sf.linear_softmax(
                x, weight, bias, dropout=0.3, seed=1, causal="lower_right", **options
            ),
            sf.linear_log_softmax(x, weight, bias, softcap=3.0, **options),
            sf.linear_softmax_topk(x, weight, 2, bias, log=True, **options).values,
            sf.linear_softmax_topk(x, weight, 3, bias, renormalize=True, **options).values,
        )

    others = [randn(shape, device, torch.float64, seed=2) for shape in [(3, 1), (3, 5)]]
    temperature = torch.tensor([[0.7], [1.6]], dtype=torch.float64, device=device)
    leaves = *layer(device, torch.float64, (2, 3), 4, 5), *others, temperature.requires_grad_()
    assert torch.autograd.gradcheck(call, leaves)


def test_each_gradient_alone_is_that_among_all(device):
    leaves = *layer(device, torch.float32, 20, 24, 300), randn((300,), device, seed=2)
    upstream = randn((20, 300), device, grad=False)

    def gradients(wanted):
        own = [each.detach().requires_grad_(i in wanted) for i, each in enumerate(leaves)]
        out = sf.linear_softmax(*own[:3], mask=own[3])
        return torch.autograd.grad(out, [own[i] for i in wanted], upstream)

    for place, expected in enumerate(gradients(range(4))):
        torch.testing.assert_close(gradients([place])[0], expected)


def test_tf32_is_coarser_only_on_cuda(device):
    x, weight, bias = layer(device, torch.float32, 130, 256, 300)
    exact = unfused.linear_softmax(x.double(), weight.double(), bias.double())
    error = (sf.linear_softmax(x, weight, bias, tf32=True) - exact).norm() / exact.norm()
    assert 2e-6 < error < 2e-3 if device.type == "cuda" else error < 2e-6


@pytest.mark.parametrize("compiles", [False, True])
def test_tf32_follows_pytorch_unless_given(device, compiles, request):
    operands = layer(device, torch.float32, 130, 256, 300)
    exact, coarse = (sf.linear_softmax(*operands, tf32=each) for each in (False, True))
    function = sf.linear_softmax
    if compiles:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    for precision, expected in [("highest", exact), ("high", coarse), ("highest", exact)]:
        torch.set_float32_matmul_precision(precision)
        assert function(*operands).equal(expected)
        assert function(*operands, tf32=False).equal(exact)
