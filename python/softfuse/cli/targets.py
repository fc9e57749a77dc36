"""A loss's target and class weights, or its teacher, from files, a block of rows at a time."""

import argparse
from typing import Any

import numpy as np

from softfuse._errors import CommandError
from softfuse.bench.operations import Operation
from softfuse.cli import layers
from softfuse.cli.array_types import float_type, whole_numbers
from softfuse.cli.blocks import Index, Logits, cut
from softfuse.cli.read_arrays import read_array
from softfuse.cli.score_flags import broadcast


class Target:
    def __init__(self, arguments: argparse.Namespace, operation: Operation, logits: Logits) -> None:
        location = arguments.inputs[operation.inputs.index("target")]
        target = read_array(location, arguments.scratch)
        shape, axis, row_shape = logits.shape, logits.axis, logits.row_shape
        takes_probabilities = operation.name == "cross_entropy"
        are_numbers = target.dtype.kind not in "biu" and target.shape == shape
        self._has_labels = not (takes_probabilities and are_numbers)
        columns = (*row_shape, 1), (*shape[:axis], 1, *shape[axis + 1 :])
        if self._has_labels and (target.dtype == bool or target.shape not in (row_shape, *columns)):
            raise CommandError(
                f"{location} holds {target.dtype} of shape {target.shape}; "
                f"expected integers of shape {row_shape}"
                + f", or probabilities of shape {shape}"
                * takes_probabilities
            )
        self._target = target.reshape(row_shape) if self._has_labels else target
        self._logits = logits
        self._ignored = -100 if arguments.ignore_index is None else arguments.ignore_index
        self._weights = None
        self.options: dict[str, Any] = {}
        self.weight = 0.0  # Of the rows that have been uploaded: a mean's denominator.
        if arguments.class_weight:
            weights = read_array(arguments.class_weight, arguments.scratch)
            self._weights = weights.astype(float_type(weights.dtype))
            self.options["class_weight"] = logits.device.upload(self._weights)

    def upload(self, rows: Index) -> tuple[tuple[Any, ...], dict[str, Any]]:
        device, axis = self._logits.device, self._logits.axis
        classes, ignored = self._logits.shape[axis], self._ignored
        if not self._has_labels:
            own = self._target[(*rows[:axis], slice(None), *rows[axis:])]
            self.weight += int(np.delete(own.shape, axis).prod())
            return (device.upload(own.astype(float_type(own.dtype))),), {}
        labels = whole_numbers(cut(self._target, rows), "the target")
        counted = labels[labels != ignored]
        if (bad := counted[(counted < 0) | (counted >= classes)]).size:  # A GPU would give NaN.
            raise CommandError(
                f"the target holds {bad[0]}; expected 0 to {classes - 1}, "
                f"or the ignore index {ignored}"
            )
        if self._weights is None:
            self.weight += counted.size
        elif self._weights.shape == (classes,):  # The operation refuses any other.
            self.weight += self._weights[counted].sum(dtype=float)
        return (device.upload(labels.astype(np.int64)),), {}


class Teacher:
    def __init__(self, arguments: argparse.Namespace, operation: Operation, logits: Logits) -> None:
        self._device, counted = logits.device, np.array(True)
        if location := arguments.counted:
            counted = read_array(location, arguments.scratch)
        self._counted = broadcast(counted, logits.row_shape, "--counted", per_row=True)
        self.weight = float(np.count_nonzero(self._counted))
        if operation.is_linear:
            self._rows, *shared = layers.read_layer(arguments, arguments.inputs[2:4])
        else:
            self._rows, shared = read_array(arguments.inputs[1], arguments.scratch), []
        shape = (*self._rows.shape[:-1], len(shared[0])) if shared else self._rows.shape
        if shape != logits.shape:
            raise CommandError(f"the teacher's logits have shape {shape}; expected {logits.shape}")
        self._shared = [layers.upload(self._device, each) for each in shared]
        self.options: dict[str, Any] = {}
        if location := arguments.teacher_bias:
            bias = read_array(location, arguments.scratch)
            self.options["teacher_bias"] = layers.upload(self._device, bias)

    def upload(self, rows: Index) -> tuple[tuple[Any, ...], dict[str, Any]]:
        operands = layers.upload(self._device, cut(self._rows, rows)), *self._shared
        return operands, {"counted": self._device.upload(cut(self._counted, rows).copy())}
