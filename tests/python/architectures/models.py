"""Lists the architectures, and makes tiny configs and models of them."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

from architectures.quirks import CONFIGS, SIZES

LENGTH = 12  # Of a text. Windows and sparse selections are shorter.
MOST_PARAMETERS = 50_000_000

_TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")


def _names(**limits):
    return {name: int(limit[1:]) for limit, names in limits.items() for name in names.split()}


# Upper limits, by the names that configs use.
_DEPTHS = _names(
    _2="""num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth
    layers num_decoder_layers num_encoder_layers speech_encoder_layers t2u_encoder_layers
    t2u_decoder_layers conformer_num_hidden_layers num_layers_per_stack num_blocks
    num_transformer_layers attn_layer_period""",
    _1="""first_k_dense_replace num_dense_layers n_group topk_group num_expert_group
    attn_layer_offset num_res_blocks""",
    _0="num_kv_shared_layers num_nextn_predict_layers",
)
_COUNTS = _names(
    _320="""vocab_size src_vocab_size tgt_vocab_size text_vocab_size vocab_size_per_layer_input
    decoder_vocab_size entity_vocab_size encoder_hash_byte_group_vocab
    ngram_vocab_size_base""",
    _64="""intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff n_inner ffn_hidden_size
    moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size mlp_dim
    dff intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size
    dim_feedforward speech_encoder_intermediate_size t2u_encoder_ffn_dim
    t2u_decoder_ffn_dim shared_experts_intermediate_size mlp_only_intermediate_size""",
    _4="""num_frames frames_per_clip num_filters
    num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    _2="num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_k index_kpool",
    _16="fusion_hidden_size head_hidden_size number_output_channels",
    _5="sliding_window attention_chunk_size sliding_window_size",
    _8="index_topk mamba_chunk_size chunk_size num_queries",
)
_HEADS = _names(
    _4="""num_attention_heads n_head n_heads num_heads encoder_attention_heads
    decoder_attention_heads attention_heads encoder_num_attention_heads
    decoder_num_attention_heads swa_num_attention_heads speech_encoder_attention_heads
    mamba_n_heads mamba_num_heads linear_num_value_heads linear_num_key_heads
    linear_num_heads index_n_heads""",
    _2="""num_key_value_heads num_kv_heads kv_n_heads num_global_key_value_heads n_groups
    o_groups encoder_num_key_value_heads decoder_num_key_value_heads
    swa_num_key_value_heads""",
)
_WIDTHS = _names(
    _64="""hidden_size d_model n_embd embed_dim dim emb_dim embedding_size out_hidden_size
    encoder_hidden_size decoder_hidden_size cross_attention_hidden_size projection_dim
    lru_width word_embed_proj_dim output_dim hidden_dim text_hidden_size
    vision_hidden_size mamba_d_ssm hidden_size_global pooler_hidden_size
    backbone_hidden_size output_channels upsample_groups attention_hidden_size adapter_in_dim
    adapter_input_size cross_hidden_size adapter_out_dim audio_hidden_size base_channels""",
    _16="""kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input mamba_d_state
    state_size ssm_state_size linear_key_head_dim linear_value_head_dim linear_head_dim""",
)
_HEAD_SIZES = _names(_16="head_dim d_kv kv_channels global_head_dim", _8="rotary_dim")
_LISTS = _names(_2="depths", _32="conv_dim neck_hidden_sizes post_process_channels")

# From the smallest to the config as it is. Sizes that no name tells of may need the larger.
_RECIPES = (
    _DEPTHS | _COUNTS | _HEADS | _WIDTHS | _HEAD_SIZES,
    _DEPTHS | _COUNTS | _HEADS | _WIDTHS,
    _DEPTHS | _COUNTS | _HEADS | dict.fromkeys(_WIDTHS, 512),
    _COUNTS | _HEADS | _WIDTHS | _HEAD_SIZES,
    _DEPTHS | _COUNTS,
    _DEPTHS,
    {},
)


def architectures():
    """Class names: each model type's main model, and its causal language model."""
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS]
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    tables += [causal, modeling_auto.MODEL_MAPPING_NAMES]
    tables += [each for name, each in vars(modeling_auto).items() if name.startswith("MODEL_FOR_")]
    main = {}
    for table in tables:
        for kind, names in table.items() if isinstance(table, dict) and _is_names(table) else ():
            main.setdefault(kind, names if isinstance(names, str) else names[0])
    return sorted({*main.values(), *causal.values()} & set(dir(transformers)))


def _is_names(table):
    return not isinstance(table, modeling_auto._LazyAutoMapping)


def default_config(name):
    model_class = getattr(transformers, name)
    config_class = model_class.config_class
    return config_class(**copy.deepcopy(CONFIGS.get(config_class.model_type, {})))


def tiny_configs(name):
    """Functions that give them, since a config may reject its new sizes."""
    is_causal = name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()

    def make(limits):
        config = _shrunk(default_config(name), limits)
        if is_causal and hasattr(config, "is_decoder"):
            config.is_decoder = True
        return config

    return [lambda limits=limits: make(limits) for limits in _RECIPES]


def _shrunk(config, limits):
    former = {name: each for name, each in vars(config).items() if not name.startswith("_")}
    former.pop("ignore_keys_at_rope_validation", None)
    if "stage_names" in former:  # A backbone's layers are picked by number.
        limits = {name: each for name, each in limits.items() if name not in _DEPTHS}
        former |= {"out_indices": config.out_indices} if hasattr(config, "out_indices") else {}
    values = {name: _shrunk_value(name, each, limits) for name, each in former.items()}
    _shorten_layer_lists(former, values)
    _keep_ratios(former, values)
    if limits.get("hidden_size") == 64:
        _shrink_images(values)
    values |= copy.deepcopy(SIZES.get(config.model_type, {})) if limits else {}
    return type(config)(**values)


def _shrunk_value(name, value, limits):
    if isinstance(value, transformers.PreTrainedConfig):
        return _shrunk(value, limits)
    if isinstance(value, float) and ("drop" in name or "jitter" in name):
        return 0.0
    if isinstance(value, (list, tuple)) and name in _LISTS and "vocab_size" in limits:
        return [min(each, _LISTS[name]) for each in value]
    if isinstance(value, (list, tuple)) and name.endswith("token_id"):
        return [_shrunk_value(name, each, limits) for each in value]
    if type(value) is not int:
        return copy.deepcopy(value)
    if name.endswith(("token_id", "token_index", "pad_index")) and "vocab_size" in limits:
        return value if value < 320 else 200 + value % 101  # Above the texts' tokens.
    return min(value, limits.get(name, value))


def _shorten_layer_lists(former, values):
    """A list with an entry for each layer keeps two that differ, if it has them."""
    for depth in (name for name in _DEPTHS if values.get(name) == 2 != former[name]):
        for name, each in former.items():
            if isinstance(each, (list, tuple)) and len(each) == former[depth]:
                values[name] = [each[0], next((e for e in each if e != each[0]), each[0])]
            elif name in ("out_indices", "vision_feature_layer") and each is not None:
                values[name] = [2] if isinstance(each, (list, tuple)) else min(each, 2)


def _keep_ratios(former, values):
    for heads, key_heads in (
        (each, each.replace("attention", "key_value")) for each in _HEADS if "num_att" in each
    ):
        if former.get(heads) and former.get(heads) == former.get(key_heads):
            values[key_heads] = values[heads]
    rope = values.get("rope_parameters")
    if isinstance(rope, dict) and "mrope_section" in rope and values.get("hidden_size") == 64:
        rope["mrope_section"] = [2, 3, 3]
    if "mamba_d_head" in former:
        values["mamba_d_head"] = "auto"
    if "qk_rope_head_dim" in former and former.get("head_dim") == former["qk_rope_head_dim"]:
        values["head_dim"] = former["head_dim"]


def _shrink_images(values):
    if type(values.get("image_size")) is type(values.get("patch_size")) is int:
        values["image_size"] = min(values["image_size"], max(64, 8 * values["patch_size"]))
        values.pop("image_embedding_size", None)
    elif isinstance(values.get("tubelet_size"), (list, tuple)):
        values["image_size"] = 4 * values["tubelet_size"][-1]


def skeleton(name, config):
    with torch.device("meta"):
        return getattr(transformers, name)._from_config(
            copy.deepcopy(config), attn_implementation="eager"
        )


def build(name, config, implementation="eager"):
    """With weights that make attention uneven and open every gate."""
    torch.manual_seed(0)
    model = getattr(transformers, name)._from_config(
        copy.deepcopy(config),
        attn_implementation=implementation,
        experts_implementation="eager",
        dtype=torch.float32,
    )
    with torch.no_grad():
        for each in model.parameters():
            if each.ndim > 1 and each.is_floating_point():
                each.normal_(0, max(each[0].numel(), 16) ** -0.5)
            elif each.is_floating_point():
                each.add_(0.1 * torch.randn_like(each) * each.where(each != 0, 1))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model
