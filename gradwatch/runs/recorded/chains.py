"""Which phases went through the same chain."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradwatch.chain.plan import Stage
from gradwatch.chain.users_stages import begins_with_a_guess
from gradwatch.chain.wrappers import USER_CODE
from gradwatch.events.block import Floats, global_norm
from gradwatch.runs.cache import remember
from gradwatch.runs.outline import Phase
from gradwatch.runs.recorded.blocks import BlockStretch
from gradwatch.runs.recorded.clips import GLOBAL_CLIPS, ROUNDING
from gradwatch.runs.source import Source, Stretch


def by_chain(source: Source, phases: Sequence[Phase]) -> list[tuple[Phase, ...]]:
    """Consecutive phases with one chain go together, whichever variables it hit in each."""
    named = [_named_earlier(source, phase) for phase in phases]
    forwards = list(itertools.pairwise(range(len(named))))
    for known, other in forwards + [pair[::-1] for pair in reversed(forwards)]:
        named[other] = _named_after(source, named[other], named[known].chain)
    return [tuple(same) for _, same in itertools.groupby(named, lambda p: _spelling(p.chain))]


def stages_lacking(stretch: Stretch, chain: Sequence[Stage]) -> int:
    """1 for steps from before the user's own code first touched a gradient, and otherwise 0."""
    is_short = isinstance(stretch, BlockStretch) and len(stretch.manifest.chain) == len(chain) - 1
    return int(is_short and begins_with_a_guess(chain))


def _spelling(chain: Sequence[Stage]) -> list[str]:
    return [str(stage) for stage in chain]


def _named_earlier(source: Source, phase: Phase) -> Phase:
    """A second `watch` goes on with the phase of the first, and begins its guess afresh."""
    if phase.chain and phase.chain[0].processor == USER_CODE:
        own = (s for s, _ in source.select(None, True, phase.attempt, phase.phase))
        for manifest in {
            s.manifest.id: s.manifest for s in own if isinstance(s, BlockStretch)
        }.values():
            phase = _named_after(source, phase, manifest.chain)
    return phase


def _named_after(source: Source, phase: Phase, chain: Sequence[Stage]) -> Phase:
    """A user's clip is only "user code" until it has acted, which in a short phase it may not."""
    if not (phase.chain and phase.chain[0].processor == USER_CODE and begins_with_a_guess(chain)):
        return phase
    clip, (guess, *rest) = chain[0], phase.chain
    if clip.limit is None or _spelling(rest) != _spelling(chain[1:]):
        return phase
    ceiling = clip.limit if clip.kind in GLOBAL_CLIPS else np.inf
    for before, after in _around_first_stage(source, phase):
        if not np.allclose(after, np.minimum(before, ceiling), rtol=ROUNDING, atol=0):
            return phase
    return replace(phase, chain=(replace(clip, rules=guess.rules), *rest))


def _around_first_stage(source: Source, phase: Phase) -> Iterator[Floats]:
    """[2, steps]: the global norms before and after it, where the first is finite."""

    def measure(stretch: Stretch) -> Floats:
        positions = 0, 1 - stages_lacking(stretch, phase.chain)
        return np.array([global_norm(stretch.read(at, ["norm"])["norm"]) for at in positions])

    for stretch, rows in source.select(None, phase.superseded, phase.attempt, phase.phase):
        norms = remember(("first stage", stretch.key), partial(measure, stretch))
        yield norms[:, rows & np.isfinite(norms[0])]
