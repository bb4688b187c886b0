"""JAX and Optax. A step stays a pure function: it returns a row, which the host queues.

Read `step/step` first, then `hook`, which calls it in place of an optimizer's `update`. In `step/`,
`norms` and `details` measure by way of `totals`, and `guard` decides whether the update happens.
"""
