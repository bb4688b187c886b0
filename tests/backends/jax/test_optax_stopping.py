import jax
import optax
import pytest

import gradwatch as gw
from tests.backends.jax import loops as m
from tests.recording.findings import SPIKE, scripted


@pytest.mark.parametrize("calls_step", [True, False])
def test_a_stop_leaves_the_block_with_weights_that_were_not_donated(tmp_path, calls_step):
    tx = optax.sgd(0.1)
    params, state = m.weights(), tx.init(m.weights())
    options = {"stop_on": "warning", "probe_every": None, "replay": False}
    with scripted() as checks, gw.watch(tmp_path, tx, **options) as watcher:
        step = watcher.jit(m.step_of(tx), donate_argnums=(0, 1))
        for number, batch in enumerate(m.batches(9)):
            params, state, loss = step(params, state, *batch)
            if number == 2:
                checks.tell(SPIKE)
            if calls_step:
                watcher.step(loss=loss)
    assert (watcher.stopped_by, len(gw.open_run(tmp_path).steps())) == (SPIKE, 3)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(params))
