"""Decides what becomes of one architecture."""

import contextlib
import functools
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers
from torch.utils._pytree import tree_map_only

import softfuse as sf
from architectures import checks, inputs, models
from architectures.quirks import WRONG_WITH_SDPA
from softfuse.transformers import _implementation, _loss, _sdpa, patch, unpatch

SERVED, LOSS_ONLY, REFUSED = "served", "loss only", "refused"
NO_ATTENTION, NOT_BUILT, DIFFERS = "no attention to replace", "could not be built", "DIFFERS"


class NoInputsError(Exception):
    pass


@dataclass
class Verdict:
    outcome: str
    notes: list[str] = field(default_factory=list)


def judge(name):
    with warnings.catch_warnings(), mock.patch.object(_sdpa, "is_faster", return_value=False):
        warnings.simplefilter("ignore")
        errors, first_built = [], None
        for make_config in models.tiny_configs(name):
            try:
                config = make_config()
                skeleton = models.skeleton(name, config)
                if unchanged := _if_unchanged(skeleton):
                    return unchanged
                _check_size(skeleton)
                model = models.build(name, config)
                first_built = first_built or (config, model)
                given = _inputs(model)
            except Exception as error:
                errors.append(_brief(error))
                if isinstance(error, NoInputsError):
                    break
            else:
                return _compare(name, config, model, given)
        # A pipeline of models, as for speech, may have no forward of its own.
        verdict = first_built and _compare(name, *first_built, given=None)
        is_compared = verdict and verdict.outcome in (SERVED, DIFFERS)
        return verdict if is_compared else Verdict(NOT_BUILT, errors[:1])


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _parts(model):
    return [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)]


def _if_unchanged(model):
    """There is nothing to run where `patch` changes nothing that is called."""
    if _loss.refusal(model) is None:
        return None
    if reason := _implementation.refusal(model):
        return Verdict(REFUSED, [reason])
    if not any(_implementation._imports_the_interface(type(each)) for each in _parts(model)):
        return Verdict(NO_ATTENTION)
    return None


def _check_size(skeleton):
    size = sum(each.numel() for each in skeleton.parameters())
    if size > models.MOST_PARAMETERS:
        raise MemoryError(f"{size:,} parameters")


def _inputs(model, candidates=inputs.candidates):
    errors = []
    for given in candidates(model):
        try:
            if checks.evaluation(model, given):
                return given
        except Exception as error:
            errors.append(error)
    raise errors[0] if errors else NoInputsError("no inputs are known")


def _compare(name, config, model, given):
    """Eager runs everything first. What it cannot do is not asked of the patched model."""
    applicable = checks.applicable(model, given) if given else {}
    cases = {label: (check, model, given) for label, check in applicable.items()}
    with contextlib.suppress(Exception):
        cases["images"] = (checks.training, model, _inputs(model, inputs.with_images))
    cases |= _towers(model, given)
    run = functools.partial(_run, model, {key: each.clone() for key, each in model.named_buffers()})
    notes, faults, expected = [] if given else ["only its parts ran"], [], {}
    for label, case in cases.items():
        with contextlib.suppress(Exception):
            expected[label] = run(*case)
    if "images" in expected:
        notes.append("with images")
    if skipped := [label for label in cases if label not in expected]:
        notes.append(f"eager fails at {', '.join(skipped)}")
    isolates = "packing" in expected and _isolates(model, given)

    patch(model)
    with mock.patch.object(sf, "attention", wraps=sf.attention) as attention:
        for label, wanted in expected.items():
            try:
                checks.compare(run(*cases[label]), wanted)
            except checks.DiffersError as error:
                cause = _known_cause(model, functools.partial(run, *cases[label]))
                if label == "packing" and not isolates and _only_keeps_apart(model, given, wanted):
                    cause = "keeps documents apart, which eager does not"
                (notes if cause else faults).append(f"{label}: {cause or error}")
            except Exception as error:
                faults.append(f"{label}: {_brief(error)}")
    try:
        if isolates and attention.called and _mixes_collated_documents(model, given, notes):
            faults.append("a document depends on another")
        if attention.called:
            faults += _against_sdpa(model, run, cases, expected)
        notes += _check_loading(name, config, model, given)
    except Exception as error:
        faults.append(_brief(error))

    if faults:
        return Verdict(DIFFERS, faults)
    if attention.called:
        return Verdict(SERVED, notes)
    if _implementation.refusal(model) is None:
        notes.append("no attention was called")
    return Verdict(NO_ATTENTION if _loss.refusal(model) else LOSS_ONLY, notes)


def _run(model, buffers, check, part, given):
    """Each check starts from the same state. Training moves statistics, and models write inputs."""
    with torch.no_grad():
        for key, each in model.named_buffers():
            if key in buffers and each.shape == buffers[key].shape:
                each.copy_(buffers[key])
    dtype = next(model.parameters()).dtype
    fresh = tree_map_only(
        torch.Tensor, lambda x: x.to(dtype if x.is_floating_point() else x.dtype, copy=True), given
    )
    return check(part, fresh)


def _softmax_with_zeros(x, dim, dtype=None):
    return x.softmax(dim, dtype=dtype) * (x.amax(dim, keepdim=True) > -1e30)


# What may explain a difference, with the type and the softmax under which it must then be gone.
_CAUSES = (
    ("uses padding that sees no key, which gets zeros", torch.float32, _softmax_with_zeros),
    ("agrees only in float64", torch.float64, lambda x, dim, dtype=None: x.softmax(dim)),
)


def _known_cause(model, run):
    for cause, dtype, softmax in _CAUSES:
        with contextlib.suppress(Exception), mock.patch("torch.nn.functional.softmax", softmax):
            try:
                unpatch(model).to(dtype)
                expected = run()
                patch(model)
                checks.compare(run(), expected)
                return cause
            finally:
                patch(model).float()
    return None


def _towers(model, given):
    """The parts for images and sound, where the model has run on text alone."""
    idle = set(_parts(model)[1:])
    hooks = [each.register_forward_hook(lambda part, *_: idle.discard(part)) for each in idle]
    if given:
        checks.evaluation(model, given)
    for hook in hooks:
        hook.remove()
    cases = {}
    for part in (each for each in _parts(model) if each in idle):
        with contextlib.suppress(Exception):
            cases[type(part).__name__] = (checks.training, part, _inputs(part))
            idle -= set(part.modules())
    return cases


def _isolates(model, given):
    """Recurrent layers do not, nor does a model that makes its masks without positions."""
    try:
        checks.mixes_documents(model, given, collated=True)
        return not checks.mixes_documents(model, given, collated=False)
    except Exception:
        return False


def _mixes_collated_documents(model, given, notes):
    try:
        return checks.mixes_documents(model, given, collated=True)
    except ValueError as error:
        if not str(error).startswith("softfuse:"):
            raise
        notes.append(f"refuses collated documents ({error})")
        return False


def _against_sdpa(model, run, cases, expected):
    """Where a model's eager masks are broken, to agree with those is to break it."""
    if not all(part._supports_sdpa for part in _parts(model)):
        return []
    faults = []
    labels = [
        each for each in expected if cases[each][0] is checks.training or each == "right padding"
    ]
    for part in _parts(unpatch(model)):
        part.set_attn_implementation("sdpa")
    for label in labels:
        try:
            sdpa = run(*cases[label])
        except Exception:
            continue
        if not checks.is_close(sdpa["output 0"], expected[label]["output 0"]):
            faults.append(f"{label}: SDPA differs from eager")
    patch(model)
    return [] if model.config.model_type in WRONG_WITH_SDPA else faults


def _only_keeps_apart(model, given, eager):
    """Whether a packed row's first document is as in eager, and the second does not see it."""
    own = checks.packing(model, given)["output 0"]
    is_same = checks.is_close(own[:, : checks.FIRST], eager["output 0"][:, : checks.FIRST])
    return is_same and not checks.mixes_documents(model, given, collated=False)


def _check_loading(name, config, patched, given):
    """By the implementation's name, a model is refused or is the patched one."""
    try:
        model = models.build(name, config, "softfuse")
    except ValueError:
        if _implementation.refusal(patched) is None:
            raise
        return []
    except KeyError as error:  # It picks a layer's class from a table of its own.
        if error.args != ("softfuse",):
            raise
        return ["cannot be loaded by name"]
    if given:
        model.load_state_dict(patched.state_dict())
        checks.compare(*(checks.evaluation(each, given) for each in (model, patched)))
    return []
