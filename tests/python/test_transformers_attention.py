"""A patched model's masks, and the arguments that reach its attention."""

import itertools
from unittest import mock

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from transformers import masking_utils as masking

import softfuse as sf
from language_models import (
    CLASSES,
    SMALL,
    Watcher,
    assert_close,
    assert_same_step,
    batch,
    build,
    step,
)
from softfuse.transformers import patch
from softfuse.transformers._attention import attend
from softfuse.transformers._masks import create_mask

pytestmark = pytest.mark.usefixtures("without_sdpa")

DOCUMENTS = [list(range(5, 16)), list(range(30, 47))]


def collated(documents, device, offsets=True):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    given = collator([{"input_ids": each} for each in documents])
    return {
        name: each.to(device) if torch.is_tensor(each) else each for name, each in given.items()
    }


def llava():
    vision = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
    config = transformers.LlavaConfig(
        text_config=SMALL | {"model_type": "llama"},
        vision_config=vision | {"model_type": "clip_vision_model", "patch_size": 14},
        image_token_index=200,
    )
    return transformers.LlavaForConditionalGeneration(config)


def qwen3_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3VLConfig(
        text_config=SMALL | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 64, "deepstack_visual_indexes": []},
    )
    return transformers.Qwen3VLForConditionalGeneration(config)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("padding", [None, "right", "left"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_step_has_no_dense_mask_and_no_wait_in_each_layer(kind, padding, use_cache):
    def waits(layers):
        model = patch(build(kind, num_hidden_layers=layers, use_cache=use_cache))
        with Watcher() as watcher, mock.patch.object(sf, "attention", wraps=sf.attention) as spy:
            step(model, batch(padding=padding))
        assert spy.call_count == layers
        for call in spy.call_args_list:
            given = {name for name in ("mask", "lengths") if call.kwargs[name] is not None}
            assert given == {None: set(), "right": {"lengths"}, "left": {"mask"}}[padding]
            assert call.kwargs["causal"] == "upper_left"
            assert call.kwargs["window"] == ((19, 0) if kind == "mistral" else None)
        assert not any(shape[-2:] == (90, 90) for shape in watcher.shapes)
        return watcher.waits

    assert waits(1) == waits(3)


FUNCTIONS = {
    "causal": (masking.causal_mask_function, None),
    "bidirectional": (masking.bidirectional_mask_function, None),
    "window": (masking.sliding_window_causal_mask_function(3), 3),
    "window of one": (masking.sliding_window_causal_mask_function(1), 1),
    "window to both sides": (masking.sliding_window_bidirectional_mask_function(2), 2),
    "wide window": (masking.sliding_window_causal_mask_function(9), 9),
    "wide window to both sides": (masking.sliding_window_bidirectional_mask_function(9), 9),
    "another window than is said": (masking.sliding_window_causal_mask_function(4), 3),
    "chunks": (masking.chunked_causal_mask_function(3, torch.zeros(2, dtype=torch.long)), 3),
}


def test_a_window_that_hides_nothing_gives_no_mask():
    function, size = FUNCTIONS["wide window to both sides"]
    options = {"local_size": size, "allow_is_bidirectional_skip": True}
    assert create_mask(2, 4, 4, function, **options) is None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_options_hide_what_eagers_mask_does(name):
    function, size = FUNCTIONS[name]
    paddings = [None, *(torch.arange(9) < torch.tensor([[9], [n]]) for n in (9, 5, 0))]
    paddings += [paddings[2].flip(-1), paddings[2][:, :6]]
    # Queries, keys and their offsets: whole rows, after a cache, in a longer one, and neither.
    sizes = [(9, 9, 0, 0), (3, 9, 6, 0), (3, 5, 6, 4), (4, 9, 0, 0), (2, 9, 3, 0), (1, 9, 8, 0)]
    for padding, (queries, keys, *offsets) in itertools.product(paddings, sizes):
        given = dict(zip(("q_offset", "kv_offset"), offsets, strict=True))
        given |= {"mask_function": function, "attention_mask": padding, "local_size": size}
        expected = masking.eager_mask(2, queries, keys, **given)
        mask = create_mask(2, queries, keys, allow_is_causal_skip=False, **given)
        options = mask.for_attention()._asdict()
        assert options.pop("offsets") is None
        assert (sf.softmax(torch.zeros(expected.shape), **options) > 0).equal(expected == 0)
        assert mask.clone().equal(expected)


@pytest.mark.parametrize(
    ("make", "offsets"),
    [
        (lambda: build("llama"), True),
        (lambda: build("llama"), False),
        (lambda: build("mistral", sliding_window=6), True),
        (lambda: build("mistral", sliding_window=6), False),
        (lambda: build("gpt2"), True),
        (llava, True),
        (llava, False),
        (qwen3_vl, True),
    ],
)
def test_packed_documents_are_as_if_alone(best_device, make, offsets):
    model = make().to(best_device).train()
    alone = [model(torch.tensor([each], device=best_device)).logits for each in DOCUMENTS]
    packed = patch(model)(**collated(DOCUMENTS, best_device, offsets)).logits
    assert_close(packed, torch.cat(alone, 1))
    other = model(**collated([DOCUMENTS[0][::-1], DOCUMENTS[1]], best_device, offsets)).logits
    assert torch.equal(other[:, 11:], packed[:, 11:])


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("padding", [(0, 0), (3, 0), (0, 3)])
@pytest.mark.parametrize("pads_position", [0, 1])
def test_an_attention_mask_does_not_join_documents(best_device, kind, padding, pads_position):
    model = build(kind, best_device).eval()
    rows = [DOCUMENTS, DOCUMENTS[::-1]]

    def padded(each_token, value=0):
        tokens = [[each for document in row for each in each_token(document)] for row in rows]
        return torch.nn.functional.pad(
            torch.tensor(tokens, device=best_device), padding, value=value
        )

    alone = [
        torch.cat([model(torch.tensor([each], device=best_device)).logits[0] for each in row])
        for row in rows
    ]
    is_text = padded(lambda document: [1] * len(document))
    positions = padded(lambda document: range(len(document)), pads_position)
    logits = patch(model)(padded(list), attention_mask=is_text, position_ids=positions).logits
    assert_close(logits[is_text.bool()], torch.cat(alone))


@pytest.mark.parametrize("offsets", [[0, 2, 4], torch.tensor([[0, 2, 4]])])
def test_offsets_that_are_no_vector_are_refused(offsets):
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    with pytest.raises(ValueError, match="as 1-D tensors of one length"):
        attend(torch.nn.Identity(), q, k, v, None, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.parametrize("cached", [0, 2])
def test_packed_documents_beside_a_cache_are_refused(cached):
    model, positions = patch(build("llama")).eval(), torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2]])
    cache = transformers.StaticCache(model.config, max_cache_len=12)
    if cached:
        cache = model(positions[:, :cached], use_cache=True).past_key_values
    with pytest.raises(ValueError, match="position_ids start again at 0 beside cached keys"):
        model(positions[:, cached:], position_ids=positions[:, cached:], past_key_values=cache)


def test_packed_documents_in_an_encoder():
    config = transformers.BertConfig(**SMALL)
    model = transformers.BertModel(config).eval()
    alone = [model(torch.tensor([each]))[0] for each in DOCUMENTS]
    given = collated(DOCUMENTS, "cpu")
    del given["labels"]
    assert_close(patch(model)(**given)[0], torch.cat(alone, 1))


def test_the_texts_offsets_leave_images_alone():
    tower = llava().model.vision_tower.eval()
    images, offsets = torch.randn(2, 3, 28, 28), torch.tensor([0, 3, 28], dtype=torch.int32)
    expected = tower(images)[0]
    assert_close(patch(tower)(images, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)[0], expected)


def packed_batch(device, rows, marks):
    lengths = [[30, 1, 59], [90], [45, 45]][:rows]
    given = {name: each[:rows] for name, each in batch(device).items()}
    positions = torch.cat([torch.arange(n) for row in lengths for n in row]).view(rows, 90)
    given["position_ids"] = positions.to(device)
    if marks == "offsets":
        offsets = [0, *itertools.accumulate(itertools.chain(*lengths))]
        for name in ("cu_seq_lens_q", "cu_seq_lens_k"):
            given[name] = torch.tensor(offsets, dtype=torch.int32, device=device)
    return given


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("marks", ["offsets", "positions"])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_packing_has_no_dense_mask_and_no_wait_in_each_layer(
    best_device, kind, rows, marks, use_cache
):
    def waits(layers):
        model = build(kind, best_device, num_hidden_layers=layers, use_cache=False)
        expected = step(model, packed_batch(best_device, rows, "positions"))
        given = packed_batch(best_device, rows, marks) | {"use_cache": use_cache}
        with Watcher() as watcher, mock.patch.object(sf, "attention", wraps=sf.attention) as spy:
            assert_same_step(patch(model), given, expected)
        assert spy.call_count == layers
        for call in spy.call_args_list:
            assert call.kwargs["mask"] is None
            assert call.kwargs["cu_seqlens"] is not None
        assert not any(shape[-2:] == (90, 90) for shape in watcher.shapes)
        return watcher.waits

    assert waits(2) == waits(4)


def test_an_encoder_checks_its_offsets_once_and_again_after_a_write():
    def waits(layers):
        model = patch(
            transformers.BertModel(transformers.BertConfig(**SMALL | {"num_hidden_layers": layers}))
        )
        given = packed_batch("cpu", 3, "offsets")
        del given["labels"]
        with Watcher() as watcher:
            model(**given)
        assert not any(shape[-2:] == (90, 90) for shape in watcher.shapes)
        given["cu_seq_lens_k"][1] += 1
        with pytest.raises(ValueError, match="cu_seq_lens_k to be equal"):
            model(**given)
        return watcher.waits

    assert waits(1) == waits(3)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("beside", ["right padding", "left padding", "chunks", "bias", "sinks"])
def test_offsets_beside_other_masks(best_device, rows, beside):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, rows, 2, 9, 8, device=best_device)
    is_text = (torch.arange(9) < torch.tensor([[7], [5]]))[:rows].to(best_device)
    chunks = masking.chunked_causal_mask_function(3, is_text.new_zeros(rows, dtype=torch.long))
    parts = {
        "right padding": {"attention_mask": is_text},
        "left padding": {"attention_mask": is_text.flip(-1)},
        "chunks": {"mask_function": chunks, "local_size": 3},
    }.get(beside, {}) | {"device": best_device, "allow_is_causal_skip": False}
    others = {
        "bias": {"position_bias": torch.randn(1, 2, 9, 9, device=best_device)},
        "sinks": {"sinks": torch.randn(rows, 2, 9, 1, device=best_device)},
    }.get(beside, {})
    # In two rows, the second document runs on past the end of the first.
    offsets = torch.tensor([0, 4, 9] if rows == 1 else [0, 4, 11, 18], device=best_device)
    documents = (torch.arange(9) < torch.tensor([[4], [2]]))[:rows, None, None].to(best_device)
    dense = masking.sdpa_mask(rows, 9, 9, **parts) & (documents == documents.mT)
    layer = torch.nn.Identity()
    expected, _ = attend(layer, q, k, v, dense, **others)
    others |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets)
    assert_close(attend(layer, q, k, v, create_mask(rows, 9, 9, **parts), **others)[0], expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_packed_mask_is_eagers(name):
    function, size = FUNCTIONS[name]
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 2], [5, 6, 7, 2, 3, 4, 5, 6, 7]])
    same = masking.packed_sequence_mask_function(masking.find_packed_sequence_indices(positions))
    given = {"mask_function": masking.and_masks(function, same), "local_size": size}
    mask = create_mask(2, 9, 9, allow_is_causal_skip=False, **given)
    is_known = name not in ("chunks", "another window than is said")
    assert (mask.for_attention().offsets is not None) == is_known
    assert mask.clone().equal(masking.eager_mask(2, 9, 9, **given))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this compiler cannot read closures")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("marks", [None, "padding", "positions", "offsets"])
def test_a_compiled_model_has_no_dense_mask(marks):
    model = build("gemma2", use_cache=False)
    given = batch(padding=marks and "left")
    expected = step(model, given)
    if marks in ("positions", "offsets"):
        given, expected = packed_batch("cpu", 3, marks), step(model, packed_batch("cpu", 3, None))

    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        tensors = [each for each in values if torch.is_tensor(each) and any(each.stride()[-2:])]
        assert not any(each.shape[-2:] == (90, 90) for each in tensors)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    assert_same_step(torch.compile(patch(model), backend=backend, fullgraph=True), given, expected)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"head_mask": torch.ones(4)}, TypeError, "LlamaAttention got the argument 'head_mask'"),
        ({"cu_seq_lens_k": None}, ValueError, "both cu_seq_lens_q and cu_seq_lens_k"),
        ({"cu_seq_lens_k": torch.tensor([0, 5, 28])}, ValueError, "cu_seq_lens_k to be equal"),
        (
            dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 11, 20])),
            ValueError,
            "to end at the number of tokens",
        ),
        (
            dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 30, 28])),
            ValueError,
            "to rise from 0",
        ),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        patch(build("llama"))(**collated(DOCUMENTS, "cpu") | keywords)


@pytest.mark.parametrize(
    ("name", "shape"), [("s_aux", (4,)), ("sinks", (4,)), ("sinks", (2, 4, 9, 1))]
)
def test_sinks_under_any_name(best_device, name, shape):
    torch.manual_seed(0)
    shapes = [(2, 4, 9, 16)] * 3 + [shape]
    q, k, v, sinks = leaves = [
        torch.randn(e, device=best_device, requires_grad=True) for e in shapes
    ]
    visible = torch.ones(9, 9, dtype=torch.bool, device=best_device).tril(-1)  # Row 0 sees nothing.
    column = sinks if sinks.ndim == 4 else sinks[:, None, None].expand(2, 4, 9, 1)
    scores = torch.cat([(q @ k.mT / 4).where(visible, -torch.inf), column], -1)
    expected = (scores.softmax(-1)[..., :-1] @ v).transpose(1, 2)
    own, _ = attend(torch.nn.Identity(), q, k, v, visible, **{name: sinks})
    assert_close(own, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), leaves) for each in (own, expected)))


def test_sparse_attention_sees_only_its_indices():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    indices = torch.tensor([[[2, -1], [0, -1], [3, 3], [1, -1]]])
    own, _ = attend(torch.nn.Identity(), q, k, v, None, indices=indices)
    assert_close(own, v[:, :, [2, 0, 3, 1]].transpose(1, 2))


def test_indices_that_were_picked_across_documents_are_refused():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    keywords = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 2, 4]))
    keywords["indices"] = torch.tensor([[[1], [0], [3], [2]]])
    documents = torch.block_diag(*[torch.ones(2, 2)] * 2).bool()
    own, _ = attend(torch.nn.Identity(), q, k, v, documents, **keywords)
    assert_close(own, v[:, :, [1, 0, 3, 2]].transpose(1, 2))
    with pytest.raises(ValueError, match="picked its indices across packed documents"):
        attend(torch.nn.Identity(), q, k, v, torch.zeros(4, 4), **keywords)


def test_a_causal_layer_without_a_mask_is_refused():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    with pytest.raises(ValueError, match="Identity has is_causal=True but got no mask"):
        attend(torch.nn.Identity(), q, k, v, None, is_causal=True)


def test_dropout_is_for_training_only():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    own, _ = attend(torch.nn.Identity().eval(), q, k, v, None, dropout=0.5)
    assert_close(own, ((q @ k.mT / 8**0.5).softmax(-1) @ v).transpose(1, 2))


def test_a_decoder_that_does_not_call_itself_causal(best_device):
    sizes = dict.fromkeys(("encoder_layers", "decoder_layers"), 1) | {"d_model": 32}
    sizes |= dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "block_size"), 8)
    config = transformers.PegasusXConfig(vocab_size=CLASSES, init_std=0.2, **sizes)
    model = transformers.PegasusXForConditionalGeneration(config).to(best_device).eval()
    tokens = batch(best_device, length=9)["input_ids"]
    other = torch.cat([tokens[:, :-1], tokens[:, :1]], 1)
    expected = model(tokens, decoder_input_ids=tokens).logits
    own, changed = (patch(model)(tokens, decoder_input_ids=each).logits for each in (tokens, other))
    assert model.config._attn_implementation == "softfuse"
    assert_close(own, expected)
    assert torch.equal(changed[:, :-1], own[:, :-1])


@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"is_causal": False}),
    ],
)
def test_bidirectional_layers(best_device, kind, changes, padding):
    model, given = build(kind, best_device, **changes), batch(best_device, padding)
    expected = step(model, given)
    assert_same_step(patch(model), given, expected)


def test_a_model_that_computes_with_its_mask_finds_eagers():
    sizes = {"batch_size": 2, "q_length": 5, "kv_length": 5, "dtype": torch.bfloat16}
    for padding in (None, torch.arange(5) < torch.tensor([[5], [3]])):
        expected = transformers.masking_utils.eager_mask(**sizes, attention_mask=padding)
        assert torch.equal(create_mask(**sizes, attention_mask=padding), expected)


def test_a_write_to_the_mask_counts():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    mask = (
        create_mask(batch_size=1, q_length=5, kv_length=5)
        .to("cpu", torch.float64, non_blocking=True)
        .to(q.dtype)
    )
    mask[..., :3].fill_(0)
    visible = (torch.arange(5) < 3) | torch.ones(5, 5, dtype=torch.bool).tril()
    assert_close(*(attend(torch.nn.Identity(), q, k, v, each)[0] for each in (mask, visible)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("padding", [None, "left"])
def test_masks_pass_through_checkpoints_and_saved_tensor_hooks(reentrant, padding):
    model, given = build("gpt2", use_cache=False), batch(padding=padding)
    expected = step(model, given)
    patch(model).gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, given, expected)
    for pack in (torch.clone, torch.Tensor.detach, lambda each: each):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda each: each):
            assert_same_step(model, given, expected)


@pytest.mark.parametrize("kind", ["bloom", "xglm", "deepseek_v4"])
def test_loading_by_name_has_the_same_checks(kind):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"), pytest.raises(ValueError, match='"softfuse" is refused, since'):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="softfuse")


def test_loading_by_name(tmp_path):
    model, given = build("llama"), batch(padding="right")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="softfuse").train()
    with Watcher() as watcher:
        assert_same_step(loaded, given, step(model, given))
    assert "softfuse::attention" in watcher.operators
