"""By model type, what cannot be guessed: configs without working defaults, and odd inputs."""

import torch


def _each(kinds, value):
    return dict.fromkeys(kinds.split(), value)


def _rope(**more):
    return {"rope_type": "default", "rope_theta": 1e4} | more


_RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 8, 16, 32],
    "depths": [1, 1, 1, 1],
    "out_indices": [2, 3, 4],
}
_SWIN = {"model_type": "swin", "embed_dim": 24, "out_indices": [2, 3, 4]}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_VOCABULARY_MAP = {
    "<image>": 300,
    "<|extra_200|>": 301,
    "IMGIMGABZ": 302,
    "<|visual token 000001|>": 303,
}

# Given to the config's class, before it is shrunk.
CONFIGS = {
    **_each(
        "detr conditional_detr dab-detr deformable_detr table-transformer",
        {"backbone_config": _RESNET},
    ),
    **_each(
        "autoformer informer time_series_transformer",
        {"prediction_length": 4, "num_time_features": 1},
    ),
    **_each("chameleon emu3", {"vocabulary_map": _VOCABULARY_MAP}),
    **_each("blip-2 instructblip", {"image_token_index": 300}),
    "instructblipvideo": {"video_token_index": 300},
    "xmod": {"default_language": "en_XX"},
    "omdet-turbo": {"backbone_config": _SWIN},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "fast_vlm": {"vision_config": {"model_type": "clip_vision_model"}},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [0, 0, 1, 1],
    },
    "lw_detr": {"projector_scale_factors": [1.0]},
    "gemma4_assistant": {
        "text_config": {
            "model_type": "gemma4_text",
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
    },
}

# They replace the shrunk values, in a part's config too.
SIZES = {
    **_each("hunyuan_v1_dense hunyuan_v1_moe ministral", {"head_dim": 16}),
    **_each("deepseek_v2 dots1", _EXPERTS),
    **_each(
        "glm4v_text glm_image_text glm_ocr_text "
        "qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text paddleocr_vl_text",
        {"rope_parameters": _rope(mrope_section=[2, 3, 3])},
    ),
    **_each("lfm2_moe", {"layer_types": ["conv", "full_attention"]}),
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _rope(mrope_section=[2, 2, 2, 2])},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": _rope(mrope_section=[3, 3, 2]),
        "moe_intermediate_size": [32, 16],
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(mrope_section=[3, 3, 2])}},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 16},
    **_each(
        "sam2_vision_model sam3_vision_model",
        {"fpn_hidden_size": 64, "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
    ),
    **_each(
        "zamba zamba2",
        {
            "num_hidden_layers": 3,
            "layers_block_type": ["mamba", "hybrid", "hybrid"],
            "attention_hidden_size": 128,
            "attention_head_dim": 32,
            "mamba_headdim": 16,
            "hybrid_layer_ids": [1, 2],
        },
    ),
    **_each(
        "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder", {"num_filters": 2}
    ),
    "sam2_hiera_det_model": {
        "image_size": [128, 128],
        "hidden_size": 16,
        "embed_dim_per_stage": [16, 32, 64, 128],
    },
    "sam3_vit_model": {"window_size": 4, "global_attn_indexes": [1]},
    "apertus1p5": {"image_token_offset": 220, "audio_token_offset": 236},
    "apertus1p5_vision_tokenizer": {"codebook_size": 16},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "vjepa2": {"crop_size": 64, "pred_hidden_size": 48, "pred_num_hidden_layers": 1},
    "vitmatte": {"fusion_hidden_sizes": [16, 16, 16, 16], "convstream_hidden_sizes": [8, 8, 8]},
    "sapiens2": {"num_key_value_heads_per_layer": None, "num_key_value_attention_heads": 2},
    "swin": {"embed_dim": 24},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "step3p5": {"moe_layers_enum": [1]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "mamba2": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "kolibri1_1": {"index_layers": [1], "index_num_heads": 2, "kv_source_layers": [0, 1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "wavtokenizer_encoder": {"codebook_dim": 64, "codebook_size": 16},
    "florence_vision": {
        "embed_dim": [16, 32, 32, 64],
        "num_heads": [1, 2, 2, 4],
        "num_groups": [1, 2, 2, 4],
    },
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 64, "intermediate_size": 16}},
    "qwen2_5_omni_bigvgan": {"upsample_initial_channel": 64},
    "depth_pro": {
        "patch_size": 112,
        "scaled_images_ratios": [1],
        "scaled_images_overlap_ratios": [0.0],
        "scaled_images_feature_dims": [32],
        "fusion_hidden_size": 32,
        "intermediate_feature_dims": [32, 32],
    },
}

# Their labels are not simply their text.
WITHOUT_LABELS = {
    "blip-2",
    "csm",
    "git",
    "instructblip",
    "instructblipvideo",
    "kyutai_speech_to_text",
    "molmo2",
    "musicgen_decoder",
    "musicgen_melody_decoder",
}

# With SDPA and no padding, some releases drop these models' causal mask. Eager keeps it.
WRONG_WITH_SDPA = {"colpali", "doge", "paligemma", "pi0", "pi05"}


def _image(config):
    side = config.vision_config.image_size
    return torch.randn(2, 3, side, side)


def _tokens(*shape):
    return torch.randint(4, 20, shape)


def _instructed(pixels):
    return {"pixel_values": pixels, "qformer_input_ids": _tokens(2, 3)}


def _patches(config):
    return {
        "pixel_values": torch.randn(2, 16, 768),
        "pixel_attention_mask": torch.ones(2, 16).long(),
        "spatial_shapes": torch.full((2, 2), 4),
    }


def _draft(config):
    """One more token, with the keys and values of the model that it assists."""
    text, shared = config.text_config, {}
    for kind in text.layer_types:
        layer = text.per_layer_config[kind] if hasattr(text, "per_layer_config") else text
        shared[kind] = tuple(torch.randn(2, 2, layer.num_key_value_heads, 9, layer.head_dim))
    embeddings = torch.randn(2, 1, 2 * config.backbone_hidden_size)
    return {
        "inputs_embeds": embeddings,
        "shared_kv_states": shared,
        "position_ids": torch.full((2, 1), 9),
    }


# Functions of the config. They add to the text, or replace it.
INPUTS = {
    **_each(
        "musicgen_decoder musicgen_melody_decoder",
        lambda c: {"input_ids": _tokens(2 * c.num_codebooks, 12)},
    ),
    **_each("siglip2 siglip2_vision_model", _patches),
    **_each(
        "mimi_decoder pocket_tts_audio_tokenizer_decoder",
        lambda c: {"latents": torch.randn(2, c.hidden_size, 6)},
    ),
    **_each("gemma4_assistant gemma4_unified_assistant", _draft),
    **_each(
        "liquid_codec liquid_codec_encoder", lambda c: {"input_features": torch.randn(2, 1923, 36)}
    ),
    "liquid_codec_decoder": lambda c: {
        "latents": torch.randn(2, c.num_codebooks * c.codebook_dim, 6)
    },
    "muse_glimmer_assistant": lambda c: {
        "noise_embeds": torch.randn(2, 4, c.hidden_size),
        "context_hidden_states": torch.randn(2, 9, c.hidden_size * len(c.target_layer_ids)),
    },
    "inkling2_vision": lambda c: {
        "pixel_values": torch.randn(16, 4800),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    },
    "udop": lambda c: {"bbox": torch.rand(2, 12, 4)},
    "kyutai_speech_to_text": lambda c: {"input_ids": _tokens(2, 12, 1 + c.num_codebooks)},
    "timesfm": lambda c: {
        "past_values": torch.randn(2, 128),
        "past_values_padding": torch.zeros(2, 128).long(),
        "freq": torch.zeros(2, 1).long(),
    },
    "fun_asr_nano_encoder": lambda c: {
        "input_features": torch.randn(2, 9, c.num_mel_bins * c.num_stacked_frames),
        "input_features_mask": torch.ones(2, 9).long(),
    },
    "qwen3_asr_encoder": lambda c: {
        "input_features": torch.randn(2, c.num_mel_bins, 200),
        "input_features_mask": torch.ones(2, 200).long(),
    },
    "blip-2": lambda c: {"pixel_values": _image(c)},
    "instructblip": lambda c: _instructed(_image(c)),
    "instructblipvideo": lambda c: _instructed(_image(c).unsqueeze(1)),
    "blip_2_qformer": lambda c: {
        "query_embeds": torch.randn(2, 5, c.hidden_size),
        "encoder_hidden_states": torch.randn(2, 9, c.encoder_hidden_size),
    },
    "idefics": lambda c: {
        "pixel_values": _image(c).unsqueeze(1),
        "image_attention_mask": torch.ones(2, 12, 1).bool(),
    },
    "kosmos-2": lambda c: {
        "image_embeds": torch.randn(2, 2, c.text_config.embed_dim),
        "image_embeds_position_mask": (torch.arange(12) // 2 == 2).repeat(2, 1),
    },
    "pix2struct": lambda c: {
        "flattened_patches": torch.rand(2, 9, 2 + c.vision_config.patch_embed_hidden_size)
    },
    "dia": lambda c: {"decoder_input_ids": _tokens(2, 7, c.decoder_config.num_channels)},
    "gemma3n_audio": lambda c: {
        "audio_mel": torch.randn(2, 32, c.input_feat_size),
        "audio_mel_mask": torch.zeros(2, 32).bool(),
    },
    "decision_transformer": lambda c: {
        "states": torch.randn(2, 4, c.state_dim),
        "actions": torch.randn(2, 4, c.act_dim),
        "returns_to_go": torch.randn(2, 4, 1),
        "timesteps": _tokens(2, 4),
    },
}
