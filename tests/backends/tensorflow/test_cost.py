"""What would make a GPU wait. The times themselves are in `make bench`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradwatch as gw
from gradwatch.backends.tensorflow.gradients.bundles import map_by_shape
from gradwatch.backends.tensorflow.gradients.tensors import branch
from gradwatch.backends.tensorflow.stats import sizes
from gradwatch.recording import drain
from tests.backends import models as m
from tests.backends.tensorflow.counting import counted_copies, op_types, ops_in


def chain():
    scale = gw.ScaleGradient((".*/bias", 2), verbose=False)
    return [gw.CheckGradient(), scale, gw.GlobalNormClip(1), gw.SummaryGradient()]


@pytest.fixture(autouse=True)
def no_timed_drains(monkeypatch):
    monkeypatch.setattr(drain, "_SECONDS_BETWEEN_DRAINS", 1e9)


def test_a_loop_copies_nothing_to_the_host_between_drains(tmp_path):
    model, (batch,) = m.mlp(), m.batches(1)
    optimizer = gw.apply_grad_processors(keras.optimizers.Adam(), chain(), model=model)
    with counted_copies() as copies, gw.watch(tmp_path, optimizer, probe_every=None) as watcher:
        step = watcher.wrap(m.make_step(model, optimizer))
        watcher.step(loss=step(*batch))
        after_first = copies["gradwatch"]
        for _ in range(100):
            watcher.step(loss=step(*batch), rate=optimizer.learning_rate)
        assert copies["gradwatch"] == after_first > 0
    assert copies["gradwatch"] - after_first < 20
    assert len(gw.open_run(tmp_path).steps()) == 101


@pytest.mark.parametrize("xla", [False, True])
def test_fit_copies_nothing_to_the_host_between_drains(tmp_path, xla):
    seen = []
    with counted_copies() as copies:
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: seen.append(copies["gradwatch"])
        )
        model, processors = m.single(jit_compile=xla), [gw.CheckGradient(), gw.SummaryGradient()]
        m.fit(model, gw.GradWatch(tmp_path, processors=processors), note, rows=800)
    assert seen == [seen[0]] * 100
    assert copies["gradwatch"] > seen[0]


def traced(folder, count, processors, width=80):
    variables = [tf.Variable(tf.ones([width, width]), name=f"v{i}/bias") for i in range(count)]
    optimizer = gw.apply_grad_processors(keras.optimizers.SGD(), processors)
    with gw.watch(folder, optimizer):
        update = tf.function(lambda gradients: optimizer.apply(gradients, variables))
        return update.get_concrete_function([tf.TensorSpec([width, width])] * count)


def test_the_step_calls_no_python_and_writes_no_summary(tmp_path):
    types = op_types(traced(tmp_path, 2, chain()))
    assert "L2Loss" in types
    assert not [
        op for op in types if any(w in op for w in ("PyFunc", "Summary", "String", "Print"))
    ]


def test_xla_keeps_a_costly_way_in_its_branch():
    def measure(wanted, gradient):
        return branch(wanted, lambda: tf.reduce_sum(gradient), lambda: tf.constant(0.0))

    compiled = tf.function(measure, jit_compile=True).experimental_get_compiler_ir
    program = compiled(tf.constant(False), tf.ones([100, 100]))("optimized_hlo")
    assert " conditional(" in program[program.index("ENTRY") :]


@pytest.mark.parametrize("modest", [True, False])
def test_the_graph_grows_in_step_with_the_variables(tmp_path, monkeypatch, modest):
    if not modest:
        monkeypatch.setattr(sizes, "_MODEST", 0)

    def edges(count):
        graph = traced(tmp_path / str(count), count, [], width=4).graph
        return sum(len(op.control_inputs) for op in graph.get_operations())

    few, some, many = map(edges, (10, 20, 30))
    assert many - some == some - few


def test_a_shape_that_comes_again_is_traced_once():
    traced = []

    def row_sums(matrix):
        traced.append(matrix.shape.as_list())
        return tf.reduce_sum(matrix, 1)

    matrices = [np.full((1, width), i, "float32") for i, width in enumerate((3, 5, 3, 3))]
    step = tf.function(lambda tensors: map_by_shape(row_sums, tensors))
    assert np.ravel(step(list(map(tf.constant, matrices)))).tolist() == [0, 5, 6, 9]
    assert sorted(traced) == [[1, 3], [1, 5]]


def test_an_update_inside_an_open_tape_is_recorded(tmp_path):
    weights, optimizer = (
        [tf.Variable(tf.fill([800, 800], x)) for x in (1.0, 2.0)],
        keras.optimizers.SGD(),
    )

    def halved_by_a_tape(gradient, variable):
        with tf.GradientTape() as own:
            own.watch(gradient)
            quarter = tf.reduce_sum(gradient**2) / 4
        return own.gradient(quarter, gradient)

    gw.apply_grad_processors(optimizer, [gw.CheckGradient(), gw.MapGradient(halved_by_a_tape)])

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.add_n([tf.nn.l2_loss(weight) for weight in weights])
            optimizer.apply(tape.gradient(loss, weights), weights)

    with gw.watch(tmp_path, optimizer, verbose=False):
        step()
    stats = gw.open_run(tmp_path).stats()
    assert stats.norm.tolist() == pytest.approx([800, 1600])
    assert stats.max_abs.tolist() == [1, 2]
    assert gw.open_run(tmp_path).stats(at="applied").max_abs.tolist() == [0.5, 1]


def test_a_variable_adds_one_op_to_a_usual_step(tmp_path):
    def plain(count):
        variables = [tf.Variable(tf.ones([80, 80])) for _ in range(count)]
        optimizer = keras.optimizers.SGD()
        update = tf.function(lambda gradients: optimizer.apply(gradients, variables))
        return ops_in(update.get_concrete_function([tf.TensorSpec([80, 80])] * count))[0]

    few, many = (ops_in(traced(tmp_path, count, []))[0] - plain(count) for count in (14, 24))
    assert many - few == 10
