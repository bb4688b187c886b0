"""The tags that gradwatch writes."""

PLUGIN = "gradwatch"

# Packed records, which stock TensorBoard passes over.
MANIFEST = "gradwatch/manifest"
BLOCK = "gradwatch/block"
AUDIT = "gradwatch/audit"
PROBE = "gradwatch/probe"
REPLAY = "gradwatch/replay"
CUT = "gradwatch/cut"

# Plain scalars that repeat what the blocks hold, for stock TensorBoard to draw.
GLOBAL_NORM = "gradwatch/global_norm"
NON_FINITE = "gradwatch/non_finite_variables"
MEAN_ABS_GRAD = "gradwatch/mean_abs_grad"
MEAN_ABS_WEIGHT = "gradwatch/mean_abs_weight"
# `Run.steps` has these, and among the scalars they would pass for the trainer's own a second time.
LOSS, LEARNING_RATE = "gradwatch/loss", "gradwatch/learning_rate"
_SUMMARY = "SummaryGradient"


def repeats_blocks(tag: str) -> bool:
    """Whether gradwatch writes this plain tag only for stock TensorBoard to draw."""
    return tag.startswith((f"{PLUGIN}/", _SUMMARY))


def summary_prefix(ordinal: int) -> str:
    """What the tags of a chain's first, second, ... `SummaryGradient` start with, from 0."""
    return _SUMMARY if ordinal == 0 else f"{_SUMMARY}_{ordinal + 1}"
