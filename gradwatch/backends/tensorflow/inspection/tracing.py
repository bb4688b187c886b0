"""Traces the training step once more, for a replay, and notes where each op comes from."""

import linecache
import os
import random
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType

import keras
import numpy as np
import tensorflow as tf

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Gradient, Model, Nested, Optimizer, Variable
from gradwatch.backends.tensorflow.gradients.measured import Gradients
from gradwatch.backends.tensorflow.inspection.batches import Program
from gradwatch.backends.tensorflow.inspection.listening import named_layers
from gradwatch.backends.tensorflow.intercepting import diverted
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.chain.running import run_stage
from gradwatch.chain.wrappers import Accumulate, OwnClip
from gradwatch.events.inspections import Origin, Where

_PACKAGE = Path(__file__).parents[3]
_FRAMEWORKS = tuple(
    f"{folder}{os.sep}"
    for folder in (Path(tf.__file__).parent, Path(keras.__file__).parent, _PACKAGE)
)
# The one model of our own.
_DEMO = str(_PACKAGE / "backends" / "keras" / "demo.py")
_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    "<f",
)


@dataclass(frozen=True)
class Site:
    """Where in the step an op was made."""

    where: Where | None = None
    layer: str | None = None
    # For an op of the backward pass: the op whose derivative it is part of, and the loss.
    forward: tf.Operation | None = None
    target: tf.Tensor | None = None


@dataclass(frozen=True)
class Step:
    """One call of an optimizer, which the trace leaves out."""

    optimizer: Optimizer
    variables: Mapping[str, Variable]
    gradients: Mapping[str, Gradient | None]
    # The name of each stage that could be traced, and the gradients after it.
    stages: Sequence[tuple[str, Mapping[str, Gradient | None]]]
    # The loss scale, under a scaler that skips steps.
    scale: tf.Tensor | None


@dataclass
class Trace:
    graph: tf.Graph = None
    inputs: list[tf.Tensor] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    sites: dict[tf.Operation, Site] = field(default_factory=dict)
    # What each call of `GradientTape.gradient` was given, in order.
    losses: list[tf.Tensor] = field(default_factory=list)

    def site(self, op: tf.Operation) -> Site:
        return self.sites.get(op) or Site()


def trace(program: Program, specs: Nested, model: Model) -> Trace:
    """`specs` is that of the step's `(args, kwargs)`."""
    paths = {id(layer): path for path, layer in named_layers(model)}
    was_eager = tf.config.functions_run_eagerly()
    # A trace runs the step's Python code, which may draw numbers.
    python, numpy = random.getstate(), np.random.get_state()
    try:
        # Functions that are traced already would hide their ops.
        tf.config.run_functions_eagerly(True)
        return _trace(program, specs, paths)
    except Exception:  # some of them need AutoGraph, which they then lack
        tf.config.run_functions_eagerly(False)
        return _trace(program, specs, paths)
    finally:
        tf.config.run_functions_eagerly(was_eager)
        random.setstate(python)
        np.random.set_state(numpy)


def _trace(program: Program, specs: Nested, paths: Mapping[int, str]) -> Trace:
    found = Trace()
    in_chain: list[bool] = []

    def note(kind: str, inputs: Nested, attrs: Nested, outputs: Nested, **others: object) -> None:
        if outputs and tf.is_symbolic_tensor(outputs[0]):
            site = _site(found, sys._getframe(1), paths)
            if site.target is not None and not any(site.target is loss for loss in found.losses):
                found.losses.append(site.target)
            found.sites[outputs[0].op] = replace(site, where="chain") if in_chain else site

    def instead_of_step(layout: Layout, grads: Gradients) -> None:
        adapter = layout.adapter
        scale = adapter.loss_scale() if adapter.skips_overflow else None
        in_chain.append(True)
        stages = list(_stages(layout, grads))
        in_chain.clear()
        found.steps.append(Step(adapter.inner, grads.variables, grads.by_name, stages, scale))

    def replayed_step(args: Nested, kwargs: Nested) -> None:
        program.step(*args, **kwargs)

    with internals.on_each_op(note), diverted(instead_of_step):
        compiled = tf.function(replayed_step, autograph=program.autograph)
        function = compiled.get_concrete_function(*specs)
    found.graph = function.graph
    found.inputs = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    return found


def _stages(
    layout: Layout, grads: Gradients
) -> Iterator[tuple[str, Mapping[str, Gradient | None]]]:
    for processor, stage in zip(layout.chain, layout.plan, strict=True):
        if isinstance(processor, Accumulate | OwnClip):
            return
        grads = run_stage(processor, stage, grads.unscaled())
        yield stage.processor, grads.by_name


def _site(found: Trace, frame: FrameType | None, paths: Mapping[int, str]) -> Site:
    """Read off the stack, since an op's traceback holds no objects. Unknown frames say nothing."""
    where: Where | None = None
    layer = forward = target = None
    while frame:
        name = frame.f_code.co_name
        if name == "_gradient_function" and forward is None:
            where, forward = "backward", _forward_op(found, frame.f_locals)
        elif name == "_GradientsHelper" and forward is None:
            where, forward = "backward", frame.f_locals.get("op")
        elif name in ("__call__", "gradient", "compute_loss"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, tf.GradientTape) and "flat_targets" in frame.f_locals:
                where, target = "backward", next(iter(frame.f_locals["flat_targets"]), None)
                break
            if name == "compute_loss" or isinstance(owner, keras.Loss):
                where = where or "loss"
            elif isinstance(owner, keras.Layer):
                where, layer = where or "forward", layer or paths.get(id(owner))
        frame = frame.f_back
    return Site(where, layer, forward if isinstance(forward, tf.Operation) else None, target)


def _forward_op(found: Trace, arguments: Mapping[str, Nested]) -> tf.Operation | None:
    """A tape keeps only those inputs and outputs that the derivative needs."""
    outputs, inputs = (
        [t for t in arguments[side] or () if tf.is_symbolic_tensor(t)]
        for side in ("outputs", "inputs")
    )
    if outputs:
        return outputs[0].op
    readers = inputs[0].consumers() if inputs else reversed(found.sites)
    scope = arguments["forward_pass_name_scope"] or ""
    fitting = (
        op for op in readers if op.type == arguments["op_name"] and op.name.startswith(scope)
    )
    return next((op for op in fitting if all(any(t is i for i in op.inputs) for t in inputs)), None)


def located(origin: Origin, op: tf.Operation) -> Origin:
    """With the line of the user's own code that is nearest `op`."""
    frames = list(op.traceback or ())
    starts = [i for i, frame in enumerate(frames) if "func_graph_from_py_func" in frame.name]
    # Code that is installed counts only if the user has none of their own.
    for others in (_FRAMEWORKS + _LIBRARIES, _FRAMEWORKS):
        for index, frame in reversed(list(enumerate(frames))):
            if frame.filename == _DEMO or not frame.filename.startswith(others):
                inside = not starts or index > starts[0]
                text = linecache.getline(frame.filename, frame.lineno).strip()[:200] or "..."
                return replace(
                    origin, file=frame.filename, line=frame.lineno, source=text if inside else None
                )
    return origin
