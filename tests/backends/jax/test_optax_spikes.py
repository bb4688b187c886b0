"""A run that skips a spike ends as its twin, which never saw the bad batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradwatch as gw
from tests.backends import chain_cases as cases
from tests.backends.jax import loops


def guarded(tx, **options):
    return gw.apply_grad_processors(tx, [gw.SkipSpikes(**options), gw.CheckGradient()])


@pytest.mark.parametrize(
    ("how", "is_watched"), [("watcher", True), ("own", True), ("own", False), ("eager", False)]
)
def test_weights_and_state_are_as_if_the_batch_had_never_come(how, is_watched, tmp_path):
    plain, data = optax.adam(0.01), loops.batches(9)
    folder = tmp_path if is_watched else None
    _, end, _ = loops.train(guarded(plain), loops.spoilt(data, 6), folder, how)
    _, twin, _ = loops.train(plain, data[:6] + data[7:], how="eager")
    loops.assert_close(end, twin)
    if is_watched:
        outcomes = gw.open_run(tmp_path).steps().outcome.tolist()
        assert outcomes == ["applied"] * 6 + ["skipped"] + ["applied"] * 2


def test_a_total_with_a_bad_micro_batch_in_it_is_thrown_away(tmp_path):
    plain, data = optax.MultiSteps(optax.adam(0.01), 2), loops.batches(16)
    _, end, _ = loops.train(guarded(plain), loops.spoilt(data, 12), tmp_path)
    loops.assert_close(end, loops.train(plain, data[:12] + data[14:], how="own")[1])
    outcomes = gw.open_run(tmp_path).steps().outcome.tolist()
    assert outcomes[11:] == ["applied", "accumulated", "skipped", "accumulated", "applied"]


@pytest.mark.parametrize("refused", [12, 13])
def test_what_multi_steps_refuses_by_its_own_rule_is_no_skipped_spike(refused, tmp_path):
    def rule(gradients, *_):
        return optax.tree.norm(gradients) > 1e7, ()

    steps = optax.MultiSteps(optax.sgd(0.01), 2, should_skip_update_fn=rule)
    data = loops.spoilt(loops.spoilt(loops.spoilt(loops.batches(19), 16), refused), refused)
    loops.train(guarded(steps), data, tmp_path, verbose=False)
    run = gw.open_run(tmp_path)
    assert run.steps().query("outcome == 'skipped'").step.tolist() == [refused, 16]
    (finding,) = [f for f in gw.diagnose(run) if f.kind == "skipped_spikes"]
    assert (finding.step, finding.evidence["skipped_steps"]) == (16, 1)


def test_a_lasting_level_is_accepted_by_a_step_that_outlives_its_watcher(tmp_path):
    tx = guarded(optax.sgd(1.0), max_consecutive=2)
    update = jax.jit(lambda gradient: tx.update(gradient, tx.init(None))[0])
    with gw.watch(tmp_path, tx):
        update(np.float32(1))
    moves = [float(update(np.float32(size))) for size in [1] * 6 + [1e30] * 4]
    assert moves == pytest.approx([-1] * 6 + [0, 0, -1e30, -1e30])


def test_where_no_memory_can_be_kept_it_is_refused_with_the_fix():
    tx = guarded(optax.sgd(1.0))
    with pytest.raises(NotImplementedError, match=r"outside jax\.vmap"):
        jax.vmap(lambda gradient: tx.update(gradient, tx.init(None)))(jnp.ones((2, 3)))
    outer = optax.MultiSteps(tx, 2)
    with pytest.raises(NotImplementedError, match="Attach the chain outside"):
        outer.update(cases.G, outer.init(cases.W))
