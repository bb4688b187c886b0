"""Runs each op of a replay, and notes for its output which birth its NaN or Inf comes from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch.backends.torch import internals
from gradwatch.backends.torch.inspection.nests import arrays_in, tensors_in
from gradwatch.backends.torch.inspection.replay import blame, faults, layouts
from gradwatch.backends.torch.inspection.replay.blame import Birth, Tainted, has_nan, is_finite
from gradwatch.backends.torch.inspection.replay.ops import Op, Tracer
from gradwatch.backends.torch.inspection.rerun.undo import (
    UndoLog,
    by_name,
    memory_of,
    written_by,
)

_FILLING = ("fill", "full", "scalar_tensor", "scatter", "pad", "where")
# Their results owe only a shape to their inputs.
_BLANK = ("_like", "new_")


@dataclass
class _Note:
    """Of a piece of memory: the op that last wrote it."""

    op: Op
    birth: Birth | None = None
    layout: layouts.Layout | None = None
    # Of data that the step takes from elsewhere, perhaps one slice after another.
    is_partly_seen: bool = False


class Births(UndoLog):
    tracer: Tracer

    def __init__(self, weights: Collection[torch.Tensor]) -> None:
        """`weights` are all parameters and buffers."""
        super().__init__()
        self._notes = WeakIdKeyDictionary()
        self._weights = {id(memory_of(weight)): weight for weight in weights}
        self._size = 0
        # The batch's tensors, as they came.
        self.batch: list[Op] = []

    def begin(self, batch: Any) -> None:
        with internals.unobserved():
            arrays = arrays_in(batch)
            self._size, axes = layouts.batch_axes(arrays)
            tensors = [pair for pair in zip(arrays, axes, strict=True) if torch.is_tensor(pair[0])]
            self.batch = [self._from_outside(t, axis, is_data=True).op for t, axis in tensors]

    def op_of(self, tensor: torch.Tensor) -> Op:
        return self._note_of(tensor).op

    def birth_of(self, tensor: torch.Tensor) -> Birth | None:
        birth = self._note_of(tensor).birth
        return birth if birth and not is_finite(tensor) else None

    def weight_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return self._weights.get(id(memory_of(tensor)))

    def _note_of(self, tensor: torch.Tensor) -> _Note:
        note: _Note | None = self._notes.get(memory_of(tensor))
        if note is None:
            is_weight = self.weight_of(tensor) is not None
            has_rows = not is_weight and tensor.shape[:1] == (self._size,)
            note = self._from_outside(tensor, 0 if has_rows else None, is_data=False)
        elif note.is_partly_seen and not note.birth:
            note.birth = _birth_outside(note, tensor, is_data=False)
        return note

    def _from_outside(self, tensor: torch.Tensor, axis: int | None, *, is_data: bool) -> _Note:
        """It counts as born before any op."""
        whole = self.weight_of(tensor)
        is_learned = isinstance(whole, torch.nn.Parameter) or getattr(whole, "requires_grad", False)
        note = _Note(Op(-1 - is_learned, is_learned=is_learned))
        self._notes[memory_of(tensor)] = note
        if axis is not None and (is_data or not tensor.storage_offset()):
            note.layout = layouts.layout_of(tensor, axis)
        note.is_partly_seen = whole is None and not is_data
        note.birth = _birth_outside(note, tensor if whole is None else whole, is_data=is_data)
        return note

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        kind = op.overloadpacket.__name__.strip("_")
        inputs = [] if any(part in kind for part in _BLANK) else tensors_in((args, kwargs))
        notes = [self._note_of(tensor) for tensor in inputs]
        node = self.tracer.note(kind, [note.op for note in notes])
        if op.is_view:
            return op(*args, **kwargs)
        written, arguments = written_by(op, args, kwargs), by_name(op, args, kwargs)
        node.has_no_targets = faults.ignores_all_targets(kind, arguments)
        before = {id(tensor): tensor.clone() for tensor in written}
        tainted = [
            Tainted(before.get(id(tensor), tensor), note.birth, note.op.is_learned)
            for tensor, note in zip(inputs, notes, strict=True)
            if note.birth and not is_finite(tensor)
        ]
        placed = [
            (tensor, where)
            for tensor, note in zip(inputs, notes, strict=True)
            if (where := layouts.along(tensor, note.layout))
        ]
        result = op(*args, **kwargs)
        if "empty" in kind:  # it may hold any bits
            result.zero_()
        given = {id(memory_of(tensor)) for tensor in inputs}
        for index, output in enumerate(_outputs(result, written)):
            if id(output) in before:
                note = self._note_of(output)
                note.op, note.is_partly_seen = node, False
            elif id(memory_of(output)) not in given:
                note = self._notes[memory_of(output)] = _Note(node)
            else:
                continue
            if note.layout is None:
                layout = layouts.passed_on(kind, arguments, placed, output)
                is_part = id(output) in before and layout and layout.count != self._size
                note.layout = None if is_part else layout
            if not is_finite(output):
                old = _swapped((args, kwargs), before)
                failure = faults.Failure(
                    kind, node.called, by_name(op, *old), output, has_nan(output)
                )
                source = blame.source_of(failure, tainted, _repeater(op, old[0], old[1], index))
                note.birth = _birth(node, failure, source, note.layout)
        return result


def _birth_outside(note: _Note, tensor: torch.Tensor, *, is_data: bool) -> Birth | None:
    if is_finite(tensor):
        return None
    is_nan = has_nan(tensor)
    is_mask = not is_nan and (tensor.numel() == 1 or not (tensor == torch.inf).any())
    has_rows = note.layout is not None and tensor.shape != (len(tensor),) * 2
    is_meant = is_mask and not (is_data or has_rows or tensor.requires_grad)
    return Birth(note.op, is_nan, _rows(tensor, note.layout), None, tensor, is_meant)


def _birth(
    op: Op, failure: faults.Failure, source: Birth | None, layout: layouts.Layout | None
) -> Birth:
    if source and not (source.is_meant and failure.has_nan):
        if source.source is not None and not source.rows and op.kind.startswith("index"):
            return replace(source, rows=_rows(failure.output, layout))  # the step looked them up
        return source
    if forward := op.forward:
        own = faults.backward_fault(forward.kind, forward.called, failure)
        fault = faults.WORDING.guarded(forward.fault) if forward.fault else own
    elif any(each.has_no_targets for each in (op, *op.parents)):
        fault = faults.NO_TARGETS
    else:
        op.fault = fault = faults.of_meant_inf(failure) if source else faults.forward_fault(failure)
    is_mask = not op.is_learned or any(part in op.kind for part in _FILLING)
    is_meant = is_mask and failure.constant is not None and not failure.has_nan
    found = [] if is_meant else _rows(failure.output, layout)
    return Birth(op, failure.has_nan, found, fault, None, is_meant)


def _rows(tensor: torch.Tensor, layout: layouts.Layout | None) -> list[int]:
    """Where there is a NaN, an Inf beside it may be a mask's."""
    if (where := layouts.along(tensor, layout)) is None:
        return []
    return layouts.rows_in(tensor.isnan() if has_nan(tensor) else tensor.isinf(), where)


def _outputs(result: Any, written: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in (*tensors_in(result), *written)}.values())


def _swapped(nest: Any, stand_ins: dict[int, torch.Tensor]) -> Any:
    if isinstance(nest, tuple | list):
        return [_swapped(part, stand_ins) for part in nest]
    if isinstance(nest, dict):
        return {key: _swapped(part, stand_ins) for key, part in nest.items()}
    return stand_ins.get(id(nest), nest)


def _repeater(op: Any, args: Any, kwargs: Any, index: int) -> blame.Repeat:
    def repeat(broken: Collection[torch.Tensor]) -> torch.Tensor | None:
        if torch.Tag.nondeterministic_seeded in op.tags:
            return None
        stand_ins = {id(tensor): tensor.clone() for tensor in written_by(op, args, kwargs)}
        stand_ins |= {id(tensor): blame.repaired(tensor) for tensor in broken}
        new_args, new_kwargs = _swapped((args, kwargs), stand_ins)
        try:
            result = op(*new_args, **new_kwargs)
        except RuntimeError:  # some ops check their arguments
            return None
        return _outputs(result, written_by(op, new_args, new_kwargs))[index]

    return repeat
