"""Gradients too small to train on."""

import re
from collections.abc import Iterator

import numpy as np

from gradwatch.causes.finding import Finding
from gradwatch.chain.problems import figure
from gradwatch.checks.gradients.updates import USUAL
from gradwatch.checks.inputs import SoundPhase
from gradwatch.checks.progress import LEARNED, MOVED
from gradwatch.checks.registry import Check
from gradwatch.checks.series import medians
from gradwatch.checks.timeline import MIN_POINTS
from gradwatch.checks.wording import counted, times
from gradwatch.events.block import Floats, Records

# A layer is starved when its gradient is under this share of the strongest layer's, and is small
# in itself: beside a layer that explodes, any other looks starved.
STARVED_SHARE = 1e-3
STARVED_SIZE = 1e-2
# It must be so for most of the phase, or for a lesser share that is still this many steps.
MOSTLY = 0.5
PARTLY, PARTLY_STEPS = 0.2, 30
# Starved layers that are not next to the input count only if there are this many.
MIN_INNER_LAYERS = 3
# The whole gradient has vanished under this size.
VANISHED_SIZE = 1e-6
# These start far below their neighbours in every healthy attention layer.
_QUERY_OR_KEY = re.compile(r"(^|[/._])(query|key|[qk]|[qk]_proj|w_?[qk])(_\w+)?$", re.IGNORECASE)


@Check("vanishing", SoundPhase, order=90, stands_back_for=("dead",))
def vanishing(timeline: SoundPhase) -> Iterator[Finding]:
    if timeline.is_long_enough and (found := _starved(timeline) or _vanished(timeline)):
        yield found


def _starved(timeline: SoundPhase) -> Finding | None:
    """A layer is judged by its largest gradient, since a bias may have none by construction."""
    profile, progress = timeline.profile, timeline.progress
    columns = {n: c for n, c in timeline.layers.items() if not _QUERY_OR_KEY.search(n)}
    if len(columns) < 2:
        return None
    sizes = np.column_stack([np.fmax.reduce(profile.sizes[:, c], axis=1) for c in columns.values()])
    # An exact zero is another check's business.
    sizes[sizes == 0] = np.nan
    with np.errstate(invalid="ignore"):
        shares = sizes / np.fmax.reduce(sizes, axis=1, keepdims=True)
    weak = (shares < STARVED_SHARE) & (sizes < STARVED_SIZE)
    time_weak = weak.sum(axis=0) / np.maximum(1, (~np.isnan(shares)).sum(axis=0))
    chosen = _suspects(time_weak, np.isnan(shares).all(axis=0), timeline)
    if not len(chosen):
        return None
    while_weak = weak[:, chosen].any(axis=1)
    typical = medians(shares[while_weak])
    chosen = chosen[np.argsort(typical[chosen], kind="stable")]
    names, worst = list(columns), chosen[0]
    # Behind a layer that starts at zero, the gradient starts at zero and climbs.
    course = shares[~np.isnan(shares[:, worst]), worst]
    if profile.zero_steps[columns[names[worst]]].all() and np.median(course) > 2 * course[0]:
        return None
    # Each layer's weights come before its bias.
    own = [c for layer in chosen for c in sorted(columns[names[layer]], key=timeline.is_bias.item)]
    strongest = names[int(np.nanargmax(typical))]
    moving = time_weak[worst] <= MOSTLY or medians(timeline.updates.ratios)[own[0]] > USUAL / 10
    rescued = bool(moving) and progress.run_fell(LEARNED)
    advice = (
        f"The signal fades between {strongest!r} and {names[worst]!r}. {_cure(timeline)}, or add "
        "normalisation or skip connections."
    )
    return timeline.finding(
        "info" if rescued else "warning",
        [timeline.names[column] for column in own],
        profile.first_steps[np.argmax(weak[:, worst])],
        f"The gradient of {names[worst]!r} is {times(1 / typical[worst])} smaller than that of "
        f"{strongest!r}, with {counted(len(chosen), 'layer')} starved in all.{progress.sentence()}",
        "The model learns all the same. " * rescued + advice,
        {
            "share_of_strongest": typical[worst],
            timeline.size_stat: medians(sizes[while_weak])[worst],
            "strongest_layer": strongest,
            "starved_layers": len(chosen),
            **progress.evidence(),
        },
        stat=timeline.size_stat,
    )


def _cure(timeline: SoundPhase) -> str:
    """PyTorch's default initialisers alone are enough to starve a deep stack of ReLUs."""
    hidden = [layer for probe in timeline.probes[:1] for layer in probe.layers[:-1]]
    activations = {layer.activation for layer in hidden}
    if "relu" in activations and not activations & {"sigmoid", "tanh", "hard_sigmoid"}:
        return f"Use {timeline.dialect.usual_weights}"
    initialisers = timeline.dialect.initialisers
    return f"Replace sigmoid or tanh there with ReLU or GELU, use {initialisers} initialisers"


def _suspects(time_weak: Floats, unseen: Records, timeline: SoundPhase) -> Records:
    """The layers that are starved for long, if they lie where a fading signal leaves them.

    That is next to the input. One weak branch among strong layers is a gate or an adapter.
    """
    steps_weak = time_weak * (timeline.steps[-1] - timeline.steps[0])
    starved = (time_weak > MOSTLY) | ((time_weak > PARTLY) & (steps_weak > PARTLY_STEPS))
    stalled = not timeline.progress.run_fell(MOVED)
    from_input = np.logical_and.accumulate(starved | unseen) & starved
    if from_input.any() or (starved.sum() >= MIN_INNER_LAYERS and stalled):
        return np.flatnonzero(starved)
    return np.empty(0, np.intp)


def _vanished(timeline: SoundPhase) -> Finding | None:
    """Every gradient is tiny, and not because the model has converged."""
    profile, progress = timeline.profile, timeline.progress
    if progress.run_fell(LEARNED):
        return None
    for steps, norms, tag in timeline.curves:
        tiny = norms < VANISHED_SIZE
        # With no loss, only a gradient that was never larger is surely not that of convergence.
        judged = tiny[len(tiny) // 2 :] if progress.known else tiny
        if len(norms) < MIN_POINTS or not judged.all():
            continue
        level = float(np.median(norms[tiny]))
        return timeline.finding(
            "warning",
            timeline.ranked(medians(profile.sizes), profile.ever_measured),
            steps[np.argmax(tiny)],
            f"The global norm is only {figure(level, 2)}, too small to train on."
            + progress.sentence(),
            "Look for a saturated output, such as a sigmoid or a softmax before a loss that "
            "expects logits, and for a factor that shrinks the loss.",
            {"global_norm": level, **progress.evidence()},
            tag=tag,
        )
    return None
