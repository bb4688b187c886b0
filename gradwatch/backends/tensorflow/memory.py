"""State on the device that no model, optimizer or checkpoint knows of."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from gradwatch.events.block import Records


class Memory:
    """Makes variables, and reads and writes them from the host, from any thread."""

    def __init__(self, device: str | None) -> None:
        self.device = device
        self.graph = current_graph()
        self.session: tf.compat.v1.Session = None
        # In graph mode, whatever uses the variables runs these first, so users need not.
        self.initializers: list[tf.Operation] = []
        self._setters: dict[int, tuple[tf.Tensor, tf.Operation]] = {}

    def variable(
        self, shape: Sequence[int], dtype: tf.DType, initial: ArrayLike = 0
    ) -> tf.Variable:
        def value() -> tf.Tensor:
            return tf.broadcast_to(tf.constant(initial, dtype), tf.constant(shape, tf.int64))

        if self.graph is None:
            return self._create(lambda: tf.Variable(value(), trainable=False))
        with tf.init_scope(), tf.name_scope("gradwatch"):
            variable = tf.compat.v1.Variable(
                value, trainable=False, collections=[], use_resource=True
            )

            def initialize() -> tf.Tensor:
                with tf.control_dependencies([variable.assign(value(), read_value=False)]):
                    return tf.constant(True)

            done = tf.cond(variable.is_initialized(), lambda: tf.constant(True), initialize)
            self.initializers.append(done.op)
            feed = tf.compat.v1.placeholder(dtype, shape)
            self._setters[id(variable)] = feed, variable.assign(feed, read_value=False)
        return variable

    def holder(self) -> tf.Variable:
        """A variable that takes an `Optional`, and starts empty. It is not for graph mode."""
        return self._create(lambda: tf.Variable(tf.raw_ops.OptionalNone(), trainable=False))

    def _create(self, make: Callable[[], tf.Variable]) -> tf.Variable:
        def create() -> tf.Variable:
            with tf.device(self.device):
                return make()

        # Strategies, traces and variable creators belong to a thread, so a new one has none.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(create).result()

    def initialize(self) -> None:
        if self.graph is not None:
            self.session.run(self.initializers)

    def fetch(self, variable: tf.Variable) -> Records:
        if self.graph is None:
            return np.asarray(variable.numpy())
        self.initialize()
        return np.asarray(self.session.run(variable))

    def fetch_rows(self, variable: tf.Variable, rows: Records) -> Records:
        if self.graph is None:
            return np.asarray(variable.sparse_read(rows).numpy())
        return self.fetch(variable).take(rows, axis=0)

    def is_damaged(self, variable: tf.Variable, *, allow_minus_inf: bool) -> bool:
        if self.graph is None and tf.reduce_all(tf.math.is_finite(variable)):
            return False  # without fetching it
        values = variable.numpy() if self.graph is None else self.session.run(variable)
        return not (np.isfinite(values) | (allow_minus_inf & (values == -np.inf))).all()

    def put(self, variable: tf.Variable, value: ArrayLike) -> None:
        value = np.broadcast_to(value, variable.shape)
        if self.graph is None:
            variable.assign(value)
        else:
            feed, assign = self._setters[id(variable)]
            self.session.run(assign, {feed: value})


def current_graph() -> tf.Graph | None:
    """The TF1-style graph being built, if any."""
    with tf.init_scope():
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
