"""Runs a trace op by op, and keeps how each value came about."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from gradwatch.backends.jax import internals
from gradwatch.backends.jax.names import is_real
from gradwatch.chain.arrays import Array
from gradwatch.recording.faults import MOST_BYTES, SECONDS

# These run their one inner trace on their own inputs.
_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")


class LimitError(Exception):
    """The replay cannot go on. The message says why."""


@dataclass(eq=False)
class Node:
    """How a value came about. Only one that is not finite holds on to arrays."""

    order: int
    shape: tuple[int, ...]
    is_real: bool
    # The op, and the calls around it from the outermost in. None of them for a given value.
    equations: tuple[Any, ...] = ()
    parents: Sequence["Node"] = ()
    # The place among the step's leaves of one that was given.
    leaf: int | None = None
    # Whether it depends on the batch, and on any other argument.
    of_batch: bool = False
    of_model: bool = False
    # If it is not finite: its array, those of its parents, and which of the op's results it is.
    array: Array | None = None
    inputs: Sequence[Array] = ()
    index: int = 0
    has_nan: bool = False

    @property
    def op(self) -> str | None:
        return self.equations[-1].primitive.name if self.equations else None

    @property
    def failed(self) -> bool:
        return self.array is not None


@dataclass(frozen=True)
class Value:
    array: Array
    node: Node
    # For what a `scan` stacked: its slices.
    parts: Sequence["Value"] = field(default=())


class Evaluation:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._deadline, self._bytes = time.monotonic() + SECONDS, 0

    def given(self, array: Array, **origin: Any) -> Value:
        return self._noted(array, (), **origin)

    def run(self, trace: Any, inputs: Sequence[Value], around: tuple[Any, ...] = ()) -> list[Value]:
        jaxpr, constants = getattr(trace, "jaxpr", trace), getattr(trace, "consts", ())
        given = [*map(self.given, constants), *inputs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(variable: Any) -> Value:
            is_literal = isinstance(variable, core.Literal)
            return self.given(variable.val) if is_literal else values[variable]

        last_use = {v: e for e in jaxpr.eqns for v in e.invars if isinstance(v, core.Var)}
        last_use |= {v: None for v in jaxpr.outvars if isinstance(v, core.Var)}
        for equation in jaxpr.eqns:
            if time.monotonic() > self._deadline:
                raise LimitError(f"it takes over {SECONDS:g} seconds")
            results = self._apply((*around, equation), list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
            for variable in equation.invars:
                if isinstance(variable, core.Var) and last_use[variable] is equation:
                    values.pop(variable, None)
        return list(map(read, jaxpr.outvars))

    def _apply(self, equations: tuple[Any, ...], inputs: list[Value]) -> list[Value]:
        equation = equations[-1]
        op, params = equation.primitive.name, equation.params
        if op in _CALLS:
            inner = params.get("jaxpr") or params["call_jaxpr"]
            return self.run(inner, inputs, equations)
        if op == "cond":
            return self.run(params["branches"][int(inputs[0].array)], inputs[1:], equations)
        if op == "while":
            return self._while(equations, inputs)
        if op == "scan" and params["length"]:
            return self._scan(equations, inputs)
        if op.startswith("debug_") and not equation.outvars:
            return []  # it has printed once already
        if op == "io_callback":
            raise LimitError("it calls back to the host")
        results = internals.evaluate(equation, [value.array for value in inputs])
        return [self._noted(r, inputs, equations=equations, index=i) for i, r in enumerate(results)]

    def _while(self, equations: tuple[Any, ...], inputs: list[Value]) -> list[Value]:
        params, rest = equations[-1].params, iter(inputs)
        of_test, of_body = (
            list(itertools.islice(rest, params[f"{k}_nconsts"])) for k in ("cond", "body")
        )
        carry = list(rest)
        while self.run(params["cond_jaxpr"], of_test + carry, equations)[0].array:
            carry = self.run(params["body_jaxpr"], of_body + carry, equations)
        return carry

    def _scan(self, equations: tuple[Any, ...], inputs: list[Value]) -> list[Value]:
        params, rest = equations[-1].params, iter(inputs)
        fixed, carry = (
            list(itertools.islice(rest, params[f"num_{k}"])) for k in ("consts", "carry")
        )
        sliced, direction, outputs = list(rest), -1 if params["reverse"] else 1, []
        for turn in range(params["length"])[::direction]:
            slices = [x.parts[turn] if x.parts else self._noted(x.array[turn], [x]) for x in sliced]
            results = self.run(params["jaxpr"], fixed + carry + slices, equations)
            carry = results[: len(carry)]
            outputs.append(results[len(carry) :])
        return carry + list(self._stacked(outputs[::direction]))

    def _stacked(self, outputs: Sequence[Sequence[Value]]) -> Iterator[Value]:
        for parts in zip(*outputs, strict=True):
            whole = self._noted(jnp.stack([part.array for part in parts]), parts)
            yield Value(whole.array, whole.node, parts)

    def _noted(self, array: Array, inputs: Sequence[Value], **fields: Any) -> Value:
        parents = [value.node for value in inputs]
        sources: dict[str, Any] = {
            kind: any(getattr(p, kind) for p in parents) for kind in ("of_batch", "of_model")
        }
        real = is_real(array)
        node = Node(len(self.nodes), np.shape(array), real, parents=parents, **sources | fields)
        self.nodes.append(node)
        if real and not np.isfinite(on_host := np.asarray(jax.device_get(array))).all():
            node.array, node.has_nan = on_host, bool(np.isnan(on_host).any())
            node.inputs = [value.array for value in inputs]
            self._bytes += on_host.nbytes
            if self._bytes > MOST_BYTES:
                raise LimitError("it needs too much memory")
        return Value(array, node)


def ancestors(nodes: Sequence[Node]) -> set[Node]:
    """These, and all that they were made from."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        new = [parent for parent in waiting.pop().parents if parent not in found]
        found.update(new)
        waiting += new
    return found
