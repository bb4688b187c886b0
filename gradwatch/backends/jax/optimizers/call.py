"""One call of an Optax optimizer's `update`: see `step.step.Call`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradwatch.backends.jax import internals
from gradwatch.backends.jax.names import flattened, is_real
from gradwatch.backends.jax.optimizers.links import Links, State, multi_steps
from gradwatch.backends.jax.step.branches import for_a_branch
from gradwatch.backends.jax.step.details import Change
from gradwatch.backends.jax.step.gradients import distinct
from gradwatch.backends.jax.step.layout import Layout
from gradwatch.backends.jax.step.sources import times
from gradwatch.backends.jax.step.step import Applied, Gathering, Handover
from gradwatch.chain.arrays import Array
from gradwatch.chain.processors import WeightDecay

# Takes the gradients, the weights, and a tree that may tell their order.
Arrange = Callable[[Mapping[str, Array], Mapping[str, Array], Any], Layout]


class OptaxCall:
    loss_scale: Array = None
    skips_overflow = False

    def __init__(
        self,
        update: internals.Function,
        links: Links,
        arrange: Arrange,
        arguments: tuple[Any, State, Any],
        extra: Mapping[str, Any],
    ) -> None:
        self._update, self._links, self._extra = update, links, extra
        self._given, self._state, self._params = arguments
        self._leaves, self._structure = flattened(self._given)
        weights = {} if self._params is None else flattened(self._params)[0]
        self._weights = {
            n: jnp.asarray(weights[n]) for n in self._leaves if is_real(weights.get(n))
        }
        gradients = {
            name: jnp.asarray(leaf) if is_real(leaf) else None
            for name, leaf in self._leaves.items()
            if is_real(leaf) or name in self._weights
        }
        self.layout = arrange(gradients, self._weights, self._params)
        self.gradients: Mapping[str, Array] = {name: gradients[name] for name in self.layout.names}
        self.variables: Mapping[str, Array] = distinct(
            {name: self._variable(name) for name in self.layout.names}
        )
        if not self._weights and self.layout.stages_of(WeightDecay):
            raise ValueError("WeightDecay needs the weights: call tx.update(grads, state, params).")

    def _variable(self, name: str) -> Array:
        if name in self._weights:
            return self._weights[name]
        return jax.ShapeDtypeStruct(self.gradients[name].shape, self.gradients[name].dtype)

    def gathering(self) -> Gathering:
        if (link := self._links.accumulation) is None:
            return Gathering()
        state = link.state(self._state)
        batches = internals.batches_of(link.values["steps"], state.gradient_step)
        is_complete = state.mini_step == batches - 1
        if steps := multi_steps(self._update):  # a micro-batch that it refuses makes no total
            is_complete &= ~internals.refuses(steps, self._given, state, self._params)
        return Gathering(is_complete, state.mini_step + 1)

    def total(self, micro_batch: Mapping[str, Array]) -> dict[str, Array]:
        link = self._links.accumulation
        assert link is not None
        steps, state = link.values["steps"], link.state(self._state)
        so_far = flattened(state.acc_grads)[0]
        return {
            name: internals.added(steps, g, so_far[name], state.mini_step).astype(g.dtype)
            for name, g in micro_batch.items()
        }

    def apply(self, handover: Handover | None) -> Applied:
        if handover is None:
            updates, state = self._update(self._given, self._state, self._params, **self._extra)
        else:
            updates, state = self._adjusted(*self._processed(handover), handover)
        moves = flattened(updates)[0]
        moves = {name: moves[name] for name in self.layout.names if is_real(moves.get(name))}
        if self._weights.keys() >= moves.keys():
            # XLA merges this sum with the user's own, which it has to store anyway.
            new = {n: optax.apply_updates(self._weights[n], move) for n, move in moves.items()}
            changes = {name: Change(self._weights[name], new[name]) for name in moves}
        else:
            twins = zip(moves, for_a_branch(list(moves.values())), strict=True)
            changes = {name: Change(None, move) for name, move in twins}
        counts = self._counter(self._state), self._counter(state)
        return Applied(
            (updates, state),
            changes,
            None if counts[0] is None else counts,
            self._links.learning_rate(self._state, state),
            self._links.refused(self._state, state),
        )

    def tree(self, gradients: Mapping[str, Array | None]) -> Any:
        """Optax has no way to leave a variable out, so one that was dropped is 0."""
        leaves = dict(self._leaves)
        for name, given in self.gradients.items():
            if given is not None:
                new = gradients.get(name)
                leaves[name] = jnp.zeros_like(given) if new is None else new
        return jax.tree.unflatten(self._structure, leaves.values())

    def _processed(self, handover: Handover) -> tuple[Any, State]:
        update, gradients, gather = (
            self._update,
            self.tree(handover.gradients),
            self.layout.accumulation,
        )
        if gather is not None and gather < self.layout.handover:
            # `MultiSteps` gets the micro-batch, and the processed total takes the place of its own.
            steps, total = multi_steps(update), gradients
            inner = steps.inner_opt

            def update_inner(_: Any, *args: Any, **kwargs: Any) -> Any:
                return inner.update(total, *args, **kwargs)

            replaced = optax.GradientTransformationExtraArgs(inner.init, update_inner)
            update = internals.around(steps, replaced).update
            batch = handover.micro_batch
            gradients = self._given if batch is None else self.tree(batch)
        result: tuple[Any, State] = update(gradients, self._state, self._params, **self._extra)
        return result

    def _adjusted(self, updates: Any, state: State, handover: Handover) -> tuple[Any, State]:
        moves, structure = flattened(updates)
        dropped = set(self.gradients) - set(handover.gradients)
        for name in (name for name in self.gradients if is_real(moves.get(name))):
            if name in handover.factors:
                moves[name] = times(moves[name], handover.factors[name])
            if name in dropped or handover.allowed is not True:
                # Adding -0 leaves every weight as it is, and adding 0 would not.
                moves[name] = jnp.where(name not in dropped and handover.allowed, moves[name], -0.0)
        if dropped:
            state = self._without_moving(dropped, state)
        if handover.allowed is not True:
            held = self._state
            if handover.discards_total is not False:
                emptied = held._replace(mini_step=state.mini_step, acc_grads=state.acc_grads)
                held = _chosen(handover.discards_total, emptied, held)
            state = _chosen(handover.allowed, state, held)
        return jax.tree.unflatten(structure, moves.values()), state

    def _without_moving(self, dropped: set[str], state: State) -> State:
        """Moments are trees like the gradients. Those of a dropped variable stay as they were."""
        like = jax.tree.structure(self._given)

        def restored(new: Any, old: Any) -> Any:
            if isinstance(new, optax.MultiStepsState):  # earlier stages need the total
                inner = merge(new.inner_opt_state, old.inner_opt_state)
                return new._replace(inner_opt_state=inner)
            if jax.tree.structure(new) != like:
                return new
            (leaves, structure), before = flattened(new), flattened(old)[0]
            return jax.tree.unflatten(
                structure, (leaves | {n: before[n] for n in dropped}).values()
            )

        def is_whole(node: Any) -> bool:
            return isinstance(node, optax.MultiStepsState) or jax.tree.structure(node) == like

        def merge(new: State, old: State) -> State:
            return jax.tree.map(restored, new, old, is_leaf=is_whole)

        return merge(state, self._state)

    def _counter(self, state: State) -> Array | None:
        """Under accumulation it counts micro-batches, where the state tells how many there were."""
        if link := self._links.accumulation:
            own = link.state(state)
            batches = internals.batches_of(link.values["steps"], own.gradient_step)
            is_constant = isinstance(batches, int)
            return own.gradient_step * batches + own.mini_step if is_constant else own.gradient_step
        count = jax.tree_util.GetAttrKey("count")
        leaves = jax.tree.leaves_with_path(state)
        return next(
            (leaf for path, leaf in leaves if count in path[-2:] and not jnp.ndim(leaf)), None
        )


def _chosen(condition: Array, new: State, old: State) -> State:
    return jax.tree.map(lambda a, b: b if a is b else jnp.where(condition, a, b), new, old)
