"""Says which fault an op had, in the words of `gradwatch.recording.faults`."""

import tensorflow as tf

from gradwatch.backends.tensorflow.inspection.blame import Birth, is_masked_row
from gradwatch.recording.faults import DOMAINS, STEEP, Fault, Wording, overflow

WORDING = Wording(
    prefix="",
    at_least="maximum(x, {})",
    from_logits="log_softmax, or a loss with from_logits=True",
    instead_of_exp="softplus, softmax or logsumexp",
    finite_mask="a finite number such as -1e4, which also fits float16",
    safe_division="Add a small number to the denominator, or use divide_no_nan.",
    of_norms="A norm, a distance or a standard deviation of exactly 0 takes such a root.",
)
_DIVISIONS = ("RealDiv", "Div", "FloorDiv", "TruncateDiv", "Xdivy", "Reciprocal", "Inv")


def forward_fault(birth: Birth) -> Fault:
    assert birth.op is not None
    kind, has_nan = _kind(birth.op), birth.has_nan
    first, last = (birth.inputs[i].tensor if birth.inputs else birth.tensor for i in (0, -1))
    if kind in ("log", "log1p", "xlogy", "xlog1py"):
        return WORDING.log(has_nan)
    if kind in ("sqrt", "rsqrt"):
        return WORDING.root(has_nan)
    if kind == "div" and tf.reduce_any(last == 0):
        return WORDING.division(has_nan)
    if kind == "pow" and (has_nan or tf.reduce_any((first == 0) & (last < 0))):
        return WORDING.power(has_nan)
    if kind in DOMAINS:
        return WORDING.outside_domain(kind)
    if is_masked_row(birth):
        return WORDING.masked_row()
    if not first.shape.num_elements():
        return Fault(
            f"{kind} of an empty tensor",
            "A mask or a selection chose nothing. Divide a sum by maximum(count, 1) instead.",
        )
    if has_nan and birth.tainted:
        return WORDING.meant_inf(kind, birth.op.type)
    if kind in ("exp", "expm1", "sinh", "cosh"):
        return WORDING.exponential(kind, birth.tensor.dtype.name)
    return _overflow(birth.op.type, birth)


def backward_fault(forward: tf.Operation, birth: Birth) -> Fault:
    """The derivative of `forward` failed, though its value was finite."""
    kind = _kind(forward)
    at_zero = birth.has_nan or any(tf.reduce_any(tf.abs(t) < 1e-18) for t in _floats(birth))
    if kind == "euclideannorm" and at_zero:
        advice = "Write it as sqrt(reduce_sum(x * x) + 1e-8)."
        return Fault("the derivative of the norm of 0", advice)
    if kind == "div" or kind in DOMAINS or (kind in STEEP and at_zero):
        return WORDING.derivative(kind)
    return _overflow(f"the derivative of {forward.type}", birth)


def _kind(op: tf.Operation) -> str:
    return "div" if op.type in _DIVISIONS else str(op.type.removesuffix("V2").lower())


def _floats(birth: Birth) -> list[tf.Tensor]:
    tensors = (value.tensor for value in birth.inputs)
    return [t for t in tensors if t.dtype.is_floating and t.shape.num_elements()]


def _overflow(subject: str, birth: Birth) -> Fault:
    sizes = [float(tf.reduce_max(tf.abs(tf.cast(t, tf.float64)))) for t in _floats(birth)]
    dtype = birth.tensor.dtype
    return overflow(subject, birth.has_nan, max(sizes, default=0.0), dtype.name, float(dtype.max))
