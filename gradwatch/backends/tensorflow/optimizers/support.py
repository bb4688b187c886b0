"""Which optimizers and strategies gradwatch can follow. The rest are refused, with the reason."""

import keras
import tensorflow as tf

from gradwatch.backends.keras_optimizers import innermost
from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Optimizer
from gradwatch.backends.tensorflow.optimizers.adapter import Adapter
from gradwatch.backends.tensorflow.optimizers.keras3 import KerasAdapter
from gradwatch.backends.tensorflow.optimizers.legacy import TfKerasAdapter, V1Adapter

_REFUSED_STRATEGIES = {
    "ParameterServerStrategy": "its workers update on their own, so no one sees a step's gradient",
    "CentralStorageStrategy": "its optimizers cannot take gradients that are already summed",
    "TPUStrategy": "a TPU has no float64, in which the norms are kept",
}


def adapter_class(optimizer: Optimizer) -> type[Adapter] | None:
    if isinstance(optimizer, keras.optimizers.Optimizer):
        return KerasAdapter
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return V1Adapter
    packages = {base.__module__.partition(".")[0] for base in type(optimizer).__mro__}
    if "tf_keras" in packages and hasattr(optimizer, "apply_gradients"):
        return TfKerasAdapter
    return None


def make_adapter(optimizer: Optimizer) -> Adapter:
    internals.check_backend()
    family = adapter_class(optimizer)
    if family is None:
        fix = "Pass the optimizer itself, such as keras.optimizers.Adam() or model.optimizer."
        raise TypeError(f"gradwatch attaches to an optimizer, but got {optimizer!r}. {fix}")
    for base in type(internals.strategy_of(innermost(optimizer))).__mro__:
        name = base.__name__.removesuffix("V1").removesuffix("V2")
        if name in _REFUSED_STRATEGIES:
            raise NotImplementedError(
                f"gradwatch does not work under {name}: {_REFUSED_STRATEGIES[name]}. "
                "Use MirroredStrategy or MultiWorkerMirroredStrategy, or one device."
            )
    return family(optimizer)


def check_device(device: str) -> None:
    kind = tf.DeviceSpec.from_string(device).device_type or "GPU"
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices(kind))
    if any(found.get("device_name") == "METAL" for found in details):
        raise NotImplementedError(
            "gradwatch does not work on Apple's Metal, which has no float64, in which the norms "
            "are kept. To train on the CPU, call tf.config.set_visible_devices([], 'GPU') before "
            "building the model."
        )


def worker_count(adapter: Adapter) -> int:
    strategy = internals.strategy_of(adapter.inner)
    return max(1, int(strategy.num_replicas_in_sync) // len(_local_devices(strategy)))


def is_chief(adapter: Adapter) -> bool:
    if worker_count(adapter) == 1:
        return True
    return bool(internals.strategy_of(adapter.inner).extended.should_save_summary)


def _local_devices(strategy: tf.distribute.Strategy) -> tuple[str, ...]:
    return tuple(strategy.extended.worker_devices) if strategy.num_replicas_in_sync > 1 else ("",)
