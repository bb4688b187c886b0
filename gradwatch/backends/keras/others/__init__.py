"""Keras on JAX and on torch. Nothing here imports TensorFlow, or the backend that is not in use.

Read `fitting` first. `on_jax` and `on_torch` each extend it, and give that framework's `Hook`.
"""
