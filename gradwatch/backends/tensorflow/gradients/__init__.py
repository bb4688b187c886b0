"""Gradients with their norms, dense or sparse, and arithmetic on them. Read `measured` first.

Compare tensors with `tf.equal`: in graph mode, `==` asks whether they are one object.
"""
