"""All that a model's first probe shows to be wrong, or to look wrong."""

from collections.abc import Iterator

from gradwatch.causes import origins
from gradwatch.causes.data import off_scale
from gradwatch.causes.heads import mismatch
from gradwatch.causes.mistake import Mistake
from gradwatch.causes.signal import bad_start
from gradwatch.chain.dialects import KERAS, Dialect
from gradwatch.events.inspections import Probe


def mistakes(probe: Probe, dialect: Dialect = KERAS) -> list[Mistake]:
    """The proven ones come first. Data that is off scale would make any weights look wrong."""
    found = [
        *_in_the_step(probe, dialect),
        *(mismatch(head, probe, dialect) for head in probe.heads),
    ]
    found.append(off_scale(probe, dialect) or bad_start(probe, dialect))
    distinct = {mistake.message: mistake for mistake in found if mistake}
    return sorted(distinct.values(), key=lambda mistake: not mistake.is_proven)


def _in_the_step(probe: Probe, dialect: Dialect) -> Iterator[Mistake]:
    if probe.scales_loss is False:
        yield Mistake(
            "loss_scale",
            [],
            f"The training step never calls {dialect.scale_loss}, but the optimizer divides each "
            "gradient by the loss scale all the same.",
            dialect.use_scaled_loss,
            is_proven=True,
        )
    if found := probe.broadcast:
        message = f"The loss has {found.cause}{origins.place(found)}."
        yield Mistake(
            "loss_mismatch", [*filter(None, [found.layer])], message, found.advice, is_proven=True
        )
