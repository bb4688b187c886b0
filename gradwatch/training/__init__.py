"""The training side: the only code that imports TensorFlow or Keras."""
