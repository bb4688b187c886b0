"""The names of a Keras model's variables on JAX or torch, with no optimizer."""

from gradwatch.backends.keras.aliases import Model
from gradwatch.backends.keras.others.names import Names


def variable_names(model: Model) -> list[str]:
    names = Names(model)
    if not model.weights:
        raise ValueError("The model has no variables yet: build it, or call it on one batch.")
    return names.of(model.trainable_variables)
