"""The stage that the user's own code or a trainer applies, and that gradwatch only sees done."""

from collections.abc import Sequence

from gradwatch.chain.plan import Stage
from gradwatch.chain.wrappers import OBSERVED, USER_CODE

# Each clip as its user writes it, by `Stage.processor`.
_CLIPS = {
    "clip_grad_norm_": "clip_grad_norm_(max_norm={:g})",
    "clip_grad_value_": "clip_grad_value_(clip_value={:g})",
    "max_grad_norm": "max_grad_norm={:g}",
    "gradient_clip_val": "gradient_clip_val={:g}",
    "clip_by_global_norm": "clip_by_global_norm({:g})",
}


def is_users_own(stage: Stage) -> bool:
    return stage.processor in (USER_CODE, *_CLIPS)


def attached(chain: Sequence[Stage]) -> list[Stage]:
    """The stages that were given to gradwatch, or to a Keras optimizer."""
    return [stage for stage in chain if not is_users_own(stage)]


def begins_with_a_guess(chain: Sequence[Stage]) -> bool:
    """A clip that is told by what it does looks like other code until it has acted."""
    return bool(chain) and chain[0].processor in OBSERVED


def spelt(stage: Stage, limit: float | None = None) -> str:
    """A stage as its user wrote it, or would write it with another `limit`."""
    if stage.processor in _CLIPS and stage.limit is not None:
        return _CLIPS[stage.processor].format(limit or stage.limit)
    return USER_CODE if stage.processor == USER_CODE else str(stage)
