"""Random inputs for a model, guessed from its signature and its config."""

import inspect
import itertools

import torch

from architectures.models import LENGTH
from architectures.quirks import INPUTS

BATCH = 2


def accepts(model, name):
    return name in inspect.signature(model.forward).parameters


def tokens(seed=0, length=LENGTH):
    return torch.randint(4, 20, (BATCH, length), generator=torch.Generator().manual_seed(seed))


def candidates(model):
    """Keywords to try, the fullest first."""
    torch.manual_seed(1)
    config = model.config
    text = {"input_ids": tokens()} if accepts(model, "input_ids") else {}
    decoder = {"decoder_input_ids": tokens(1, 7)} if accepts(model, "decoder_input_ids") else {}
    if config.model_type in INPUTS:
        yield text | decoder | INPUTS[config.model_type](config)
        return
    media = list(itertools.chain(_images(model), _sounds(model), _series(model)))
    # A model that writes wants placeholders for media in its text. Its towers are run apart.
    for each in [{}, *media] if text and model.can_generate() else [*media, {}]:
        if text or each:
            yield text | decoder | each
    if text:
        yield text | {"use_cache": False}
    elif accepts(model, "inputs_embeds"):
        yield {"inputs_embeds": torch.randn(BATCH, LENGTH, config.hidden_size)}


def with_images(model):
    """Keywords to try for one text with images in it, if the model takes such."""
    config = model.config
    token = getattr(config, "image_token_id", None)
    if token is None or not hasattr(model, "get_image_features"):
        return
    torch.manual_seed(1)
    for each in _images(model):
        media = {name.replace("input_ids", "pixel_values"): x for name, x in each.items()}
        if accepts(model, "image_sizes") and "pixel_values" in media:
            media["image_sizes"] = torch.tensor([media["pixel_values"].shape[-2:]] * BATCH)
        try:
            with torch.no_grad():
                features = model.eval().get_image_features(**media, return_dict=True).pooler_output
            counts = [x.numel() // config.get_text_config().hidden_size for x in features]
        except Exception:
            continue
        counts = counts if len(counts) == BATCH else [sum(counts)]
        text = torch.tensor([[5, *(x for n in counts for x in (*[token] * n, 6, 7))]])
        kinds = {name: (text == token).long() for name in ("mm_token_type_ids", "token_type_ids")}
        yield media | {"input_ids": text} | {n: x for n, x in kinds.items() if accepts(model, n)}


def _setting(config, names, default):
    parts = [getattr(config, name, None) for name in config.sub_configs]
    for part, name in itertools.product([config, *parts], names.split()):
        if value := getattr(part, name, None):
            return value
    return default


def _images(model):
    config = model.config
    channels = _setting(config, "num_channels in_channels", 3)
    size = _setting(config, "image_size", 64)
    patch = _setting(config, "patch_size", 16)
    size = tuple(size) if isinstance(size, (list, tuple)) else (size, size)
    first = next(iter(inspect.signature(model.forward).parameters), None)
    grid_name = "image_grid_thw" if accepts(model, "image_grid_thw") else "grid_thw"
    if accepts(model, grid_name) and isinstance(patch, int):
        merges = {"merge_sizes": torch.tensor([2, 2])} if accepts(model, "merge_sizes") else {}
        frames = _setting(config, "temporal_patch_size patch_temporal", 1)
        grid = torch.tensor([[1, 4, 4], [1, 2, 4]])
        for shape in ((channels * frames * patch**2,), (channels, patch, patch)):
            yield {first: torch.randn(24, *shape), grid_name: grid} | merges
    if accepts(model, "target_sizes"):
        sizes = torch.tensor([[4, 4], [4, 4]], dtype=torch.int32)
        yield {first: torch.randn(1, channels, patch, 32 * patch), "target_sizes": sizes}
    if accepts(model, "pixel_position_ids"):
        places = torch.cartesian_prod(*[torch.arange(6)] * 2).repeat(BATCH, 1, 1)
        yield {first: torch.rand(BATCH, 36, channels * patch**2), "pixel_position_ids": places}
    for name in ("pixel_values", "pixel_values_videos"):
        if accepts(model, name):
            frames = _setting(config, "num_frames frames_per_clip", 2)
            for sides in dict.fromkeys([size if max(size) <= 256 else (64, 64), (112, 112), size]):
                yield {name: torch.randn(BATCH, channels, *sides)}
                yield {name: torch.randn(BATCH, frames, channels, *sides)}
            break


def _sounds(model):
    config = model.config
    bins = _setting(config, "num_mel_bins input_feat_per_channel feature_projection_input_dim", 0)
    bins = bins or _setting(config, "feature_size input_dim input_feat_size input_size", 80)
    frames = 2 * _setting(config, "max_source_positions", 32)
    shapes = {
        "input_features": [(64, bins), (bins, 64), (bins, frames), (64, 4 * bins)],
        "input_values": [(3840,), (1, 3840), (_setting(config, "max_length", 64), bins)],
    }
    for name, each in shapes.items():
        for shape in each if accepts(model, name) else ():
            sound = {name: torch.randn(BATCH, *shape)}
            yield sound
            if accepts(model, f"{name}_mask"):
                yield from (sound | {f"{name}_mask": torch.ones(BATCH, n).long()} for n in shape)


def _series(model):
    if accepts(model, "past_values"):
        length = _setting(model.config, "context_length", 32)
        channels = _setting(model.config, "num_input_channels", 1)
        yield {"past_values": torch.randn(BATCH, length, channels)}
        yield {"past_values": torch.randn(BATCH, length)}
    if accepts(model, "past_time_features"):
        past = model.config.context_length + max(model.config.lags_sequence)
        future = model.config.prediction_length
        yield {
            "past_values": torch.randn(BATCH, past),
            "past_time_features": torch.randn(BATCH, past, 1),
            "past_observed_mask": torch.ones(BATCH, past),
            "future_values": torch.randn(BATCH, future),
            "future_time_features": torch.randn(BATCH, future, 1),
        }
