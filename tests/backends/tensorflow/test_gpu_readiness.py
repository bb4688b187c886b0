"""What a GPU would make of a recorded step, going by TensorFlow's own list of its kernels."""

import collections
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import config, kernels, op_def_registry

import gradwatch as gw
from tests.backends import models as m

GPU_KERNELS = collections.defaultdict(list)
for kernel in kernels.get_all_registered_kernels().kernel:
    if kernel.device_type in ("GPU", "DEFAULT"):
        GPU_KERNELS[kernel.op].append(kernel)
BRANCHES = {"If", "StatelessIf", "While", "StatelessWhile"}

needs_kernels = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this build of TensorFlow lists no GPU kernels"
)


def kernel_for(op):
    def allows(constraint):
        value = op.node_def.attr[constraint.name]
        return set(value.list.type or [value.type]) <= set(constraint.allowed_values.list.type)

    fitting = [k for k in GPU_KERNELS[op.type] if all(map(allows, k.constraint))]
    return min(fitting, key=lambda kernel: kernel.device_type != "GPU", default=None)


def awaited(op):
    """The tensors that the host must get from the device before it can launch `op`."""
    inputs = iter(op.inputs)
    for argument in op_def_registry.get(op.type).input_arg:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        for tensor in [origin(next(inputs)) for _ in range(count)]:
            if argument.name in kernel_for(op).host_memory_arg and is_on_device(tensor):
                yield tensor


def origin(tensor):
    while tensor.op.type in ("Identity", "Squeeze"):
        tensor = tensor.op.inputs[0]
    return tensor


def is_on_device(tensor):
    if tensor.dtype == tf.resource or tf.get_static_value(tensor) is not None:
        return False
    if tensor.op.type == "Placeholder":  # small integers that enter a branch are shapes or counters
        return tensor.dtype != tf.int32 or tensor.shape.num_elements() not in range(9)
    outputs = {argument.name for argument in op_def_registry.get(tensor.op.type).output_arg}
    return not outputs & set(kernel_for(tensor.op).host_memory_arg)


@pytest.fixture
def our_ops(monkeypatch):
    """Fills with the ops that gradwatch makes for a GPU, in branches too."""
    made, create = [], tf.Graph._create_op_internal

    def noting(graph, *args, **kwargs):
        op, frame = create(graph, *args, **kwargs), sys._getframe(1)
        while frame.f_globals["__name__"].startswith("tensorflow"):
            frame = frame.f_back
        ours = frame.f_globals["__name__"].startswith("gradwatch")
        if ours and op.type not in ("Const", "Placeholder") and "CPU" not in op.device:
            made.append(op)
        return op

    monkeypatch.setattr(tf.Graph, "_create_op_internal", noting)
    monkeypatch.setattr("gradwatch.backends.tensorflow.internals.has_gpu", lambda: True)
    return made


def train(folder, chain=(), *, policy=None, accumulate=False, replay=True):
    """Small and large weights, and a small and a large table."""
    tokens = keras.Input((4,), dtype="int32")
    tables = [keras.layers.Embedding(rows, 80, dtype=policy)(tokens) for rows in (10, 1000)]
    hidden = keras.layers.Dense(300, dtype=policy)(keras.layers.Flatten()(tables[0] + tables[1]))
    model = keras.Model(tokens, keras.layers.Dense(1)(hidden))
    optimizer = keras.optimizers.SGD()
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 1.0) if policy else optimizer
    model.compile(gw.AccumGradOptimizer(optimizer, 2) if accumulate else optimizer, "mse")
    xy = np.arange(64).reshape(16, 4) % 10, m.data(16)[1]
    m.fit(model, gw.GradWatch(folder, processors=chain, replay=replay), xy=xy)
    return gw.open_run(folder)


def every_processor():
    return [
        gw.CheckGradient(),
        gw.SkipSpikes(),
        gw.ScaleGradient((".*/bias", 2), verbose=False),
        gw.WeightDecay(0.1, ".*/kernel"),
        gw.ValueClip(-1, 1),
        gw.NormClip(1),
        gw.AverageNormClip(1),
        gw.GlobalNormClip(1),
        gw.CheckGradient("skip"),
        gw.SummaryGradient(),
    ]


@needs_kernels
def test_the_list_knows_what_a_gpu_lacks():
    with tf.Graph().as_default():
        counts = tf.compat.v1.placeholder(tf.int64, [100])
        assert kernel_for(tf.argmax(counts).op) is None
        assert kernel_for(tf.gather(["a", "b"], counts).op) is None
        assert list(awaited(tf.reduce_sum(tf.cast(counts, tf.int32)).op))
        assert list(awaited(tf.unstack(counts)[0].op))
        assert not list(awaited(tf.reduce_sum(counts).op))


@needs_kernels
@pytest.mark.parametrize("options", [{}, {"policy": "mixed_float16", "accumulate": True}], ids=str)
def test_every_op_runs_on_a_gpu_and_only_branches_wait_for_it(tmp_path, our_ops, options):
    train(tmp_path, every_processor(), **options)
    assert {"UnsortedSegmentSum", "ArgMax", "Unique"} <= {op.type for op in our_ops}
    assert {op.name for op in our_ops if kernel_for(op) is None} == set()
    assert {op.name for op in our_ops if op.type not in BRANCHES and list(awaited(op))} == set()


@needs_kernels
@pytest.mark.parametrize(
    ("chain", "replay", "waits"), [([], False, 1), ([], True, 2), (every_processor(), True, 4)]
)
def test_how_often_a_usual_step_waits(tmp_path, our_ops, chain, replay, waits):
    train(tmp_path, chain, replay=replay)
    usual = [op for op in our_ops if not op.graph.is_control_flow_graph]
    assert len({tensor.ref() for op in usual for tensor in awaited(op)}) == waits


def test_a_step_under_xla_has_no_branch_and_keeps_a_failure(tmp_path, our_ops):
    stack = [keras.layers.Dense(1100, name="wide"), m.Saboteur([2]), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((1000,)), *stack])
    model.compile(spy := m.SpySGD(1e-3), "mse", jit_compile=True)
    xy = np.random.default_rng(0).normal(size=(32, 1000)), m.data(32)[1]
    m.fit(model, gw.GradWatch(tmp_path, verbose=False), xy=xy)
    assert "XlaVariadicReduceV2" in {op.type for op in our_ops}
    assert not BRANCHES & {op.type for op in our_ops}
    run, (_, before) = gw.open_run(tmp_path), spy.saw(stack[0].kernel)
    stats = run.stats("wide/kernel").set_index("step")
    assert stats.weight_norm[2] == pytest.approx(m.norm(before[2]), rel=1e-5)
    assert gw.diagnose(run)[0].origin.where == "backward"  # the later weights fail going forward


def test_the_way_for_a_gpu_and_for_determinism_gives_the_same_numbers(tmp_path, request):
    def stats(name):
        keras.utils.set_random_seed(0)
        return train(tmp_path / name, every_processor()).stats(at="applied").select_dtypes(float)

    usual, ops = stats("usual"), request.getfixturevalue("our_ops")
    config.enable_op_determinism()
    try:
        np.testing.assert_allclose(stats("deterministic"), usual, rtol=1e-5)
    finally:
        config.disable_op_determinism()
    assert "ResourceStridedSliceAssign" in {op.type for op in ops}
    assert not [op.type for op in ops if "Scatter" in op.type]


def test_all_state_goes_to_the_device_of_a_model_that_was_unbuilt(tmp_path):
    code = """
        import gc, sys, tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, two)
        import keras, gradwatch as gw
        from tests.backends import models as m

        with tf.device("CPU:1"):
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse", jit_compile=True)
            m.fit(model, gw.GradWatch(sys.argv[1]), xy=m.data())
        print(*{v.device[-5:] for v in gc.get_objects() if issubclass(type(v), tf.Variable)})
    """
    assert m.finish(m.python(code, tmp_path)).split() == ["CPU:1"]
    assert gw.open_run(tmp_path).steps().has_loss.tolist() == [True] * 12


def test_metal_is_refused_before_any_update(tmp_path, monkeypatch):
    details = {"device_name": "METAL"}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda device: details)
    model = m.compiled()
    with pytest.raises(NotImplementedError, match=r"Metal, which has no float64.*on the CPU"):
        m.fit(model, gw.GradWatch(tmp_path))
    m.fit(model)
    assert model.optimizer.iterations.numpy() == 12
