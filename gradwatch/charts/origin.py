"""Where a NaN was born, as HTML: the model with the culprit marked, and op, line and rows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradwatch.causes import origins
from gradwatch.chain.problems import listing
from gradwatch.charts import markup
from gradwatch.charts.drawing.text import escape, shorten
from gradwatch.checks.wording import counted, layers_of, opening
from gradwatch.events.inspections import Origin, Replay
from gradwatch.runs import Run, overview

# On each side of the culprit: how many blocks are named next to it, and how many at the far end.
_NEAR, _FAR = 6, 3
_AFTER_THE_LOSS = {"backward": "backward pass", "chain": "chain", "update": "update"}


class Stop(NamedTuple):
    """A layer, a block of layers, or a part of the step that is no layer."""

    label: str
    is_culprit: bool = False


def is_known(replay: Replay | None) -> bool:
    return replay is not None and replay.origin.where != "unknown"


def origin_html(run: Run, attempt: int, replay: Replay) -> str:
    origin, names = replay.origin, overview.outline(run).names
    probe = overview.probe_at(run, replay.step, None, attempt)
    probed = [output.layer for output in probe.layers] if probe else []
    separator = "/" if any("/" in name for name in names) else "."
    stops = route(probed or layers_of(names), origin, separator)
    remark = f"{opening(origin.cause)}, at step {replay.step:,}."
    if replay.other_run is not None:
        remark += f" That was in the run {replay.other_run}."
    elif not probed:
        remark += " With no probe, only layers that have trained weights can be listed."
    tiles = "<span>→</span>".join(map(_tile, stops)) if replay.other_run is None else ""
    facts = list(_facts(origin))
    parts = [
        markup.heading(f"Born in {origins.part(origin)}", remark),
        f'<div class="gw-chain">{tiles}</div>' * bool(tiles),
        markup.source(origin),
        markup.tiles(facts) * bool(facts),
    ]
    return f'<div class="gw-origin">{"".join(parts)}</div>'


def route(layers: Sequence[str], origin: Origin, separator: str) -> list[Stop]:
    """The step from the inputs to the loss. Blocks that do not hold the culprit are one stop."""
    where, culprit = origin.where, origin.layer
    nearest = culprit or next(iter(layers[:1] if where == "inputs" else layers[-1:]), "")
    stops = list(_folded(list(dict.fromkeys(layers)), nearest.split(separator), separator))
    labels = [label for label, _ in stops]
    focus = labels.index(nearest) if nearest in labels else None
    marked = [
        Stop(label if size == 1 else f"{label} ({size:,} layers)", label == culprit)
        for label, size in stops
    ]
    if focus is None:
        # No list has it, so its place among the others is not known.
        middle = _thinned(marked) + [Stop(f"{culprit} (somewhere in the model)", True)] * bool(
            culprit
        )
    else:
        before, after = _thinned(marked[:focus][::-1])[::-1], _thinned(marked[focus + 1 :])
        middle = [*before, marked[focus], *after]
    outside = not culprit
    if outside and where in ("forward", "weights"):
        middle.append(Stop(f"{origins.part(origin)}, outside these layers", True))
    targets = [Stop("targets", True)] * (outside and where == "targets")
    later = [Stop(_AFTER_THE_LOSS[where], True)] if outside and where in _AFTER_THE_LOSS else []
    inputs, loss = (Stop(end, outside and where == end) for end in ("inputs", "loss"))
    return [inputs, *middle, *targets, loss, *later]


def _folded(layers: list[str], open_path: list[str], separator: str) -> Iterator[tuple[str, int]]:
    """Blocks and their sizes. Those along `open_path` give way to what they hold."""

    def block(layer: str) -> str | None:
        path = layer.split(separator)
        pairs = zip(path, open_path, strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if shared == len(path) < len(open_path):
            return None
        return separator.join(path[: min(shared + 1, len(open_path))])

    blocks: dict[str, list[str]] = {}
    for layer in layers:
        if name := block(layer):
            blocks.setdefault(name, []).append(layer)
    culprit = separator.join(open_path)
    for name, inside in blocks.items():
        yield inside[0] if len(inside) == 1 and name != culprit else name, len(inside)


def _thinned(stops: list[Stop]) -> list[Stop]:
    """They begin next to the culprit."""
    if len(stops) <= _NEAR + _FAR + 1:
        return stops
    return [*stops[:_NEAR], Stop(f"{len(stops) - _NEAR - _FAR:,} more"), *stops[-_FAR:]]


def _tile(stop: Stop) -> str:
    label = escape(shorten(stop.label, 64))
    if stop.is_culprit:
        return f'<div class="gw-tile gw-error gw-culprit">{markup.sign("error")}{label}</div>'
    return f'<div class="gw-tile">{label}</div>'


def _facts(origin: Origin) -> Iterator[markup.Fact]:
    if origin.op:
        remark = "Its derivative failed, in the backward pass." * (origin.where == "backward")
        yield "Op", origin.op, remark or "Its values grew too large." * origin.overflowed
    if origin.rows:
        count = counted(len(origin.rows), "row")
        yield "Rows of the batch", listing(origin.rows, 12), f"{count}, counted from 0."
