"""Turns a backend's rows into a block of the file format."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradwatch.events import block as b
from gradwatch.events.block import ABSENT, Block, Floats, Records
from gradwatch.events.manifest import Manifest
from gradwatch.events.stats import GRADIENT_STATS, WEIGHT_STATS
from gradwatch.recording.backend import Rows, Summary


@dataclass(frozen=True)
class Steps:
    """Calls of one chain, in order, with a column for each of the manifest's variables."""

    manifest: Manifest
    facts: Records  # FACTS
    block: Block
    summaries: list[Summary]


def assemble(parts: Sequence[Rows], offset: int) -> Steps:
    """Merge the rows of one chain. They still lack what only the training loop knows."""
    manifest = parts[0].manifest
    column_of = {variable.name: column for column, variable in enumerate(manifest.variables)}
    sizes = np.array([variable.size for variable in manifest.variables], np.float64)

    def merged(arrays: Sequence[Floats], order: Records, axis: int, fill: float) -> Floats:
        widened = []
        for rows, array in zip(parts, arrays, strict=True):
            wide = np.full((*array.shape[:axis], len(sizes), *array.shape[axis + 1 :]), fill)
            wide[(slice(None),) * axis + ([column_of[name] for name in rows.names],)] = array
            widened.append(wide)
        return np.concatenate(widened)[order]

    facts = np.concatenate([rows.facts for rows in parts])
    order = np.argsort(facts["call"])
    facts, norms = facts[order], merged([rows.norms for rows in parts], order, 2, ABSENT)
    detail_calls = np.concatenate([rows.detail_calls for rows in parts])
    order = np.argsort(detail_calls)
    # If a ring overran, details may have outlived their step's row.
    order = order[np.isin(detail_calls[order], facts["call"])]
    weights = _weight_details(merged([rows.weights for rows in parts], order, 1, ABSENT), sizes)
    gradients = merged([rows.gradients for rows in parts], order, 2, 0.0)

    steps = _steps(facts, norms, offset)
    steps["detail"] = np.isin(facts["call"], detail_calls)
    detailed = norms[steps["detail"]]
    details = {
        position: _gradient_details(gradients[:, tap], detailed[:, position], sizes)
        for tap, position in enumerate(sorted({tap.position for tap in manifest.taps}))
    }
    counted = (detailed[:, 0] != ABSENT) & (sizes > 0)
    steps["mean_abs_grad"][steps["detail"]] = _mean(details[0]["mean_abs"], counted)
    steps["mean_abs_weight"][steps["detail"]] = _mean(weights["weight_mean_abs"], counted)
    block = Block(manifest.id, steps, list(norms.transpose(1, 0, 2)), details, weights)
    summaries = sorted((s for rows in parts for s in rows.summaries), key=lambda s: s.call)
    return Steps(manifest, facts, block, summaries)


def _steps(facts: Records, norms: Floats, offset: int) -> Records:
    steps = np.zeros(len(norms), b.STEP)
    steps["step"] = facts["call"] + offset
    for name in ("iterations", "outcome", "learning_rate", "loss_scale"):
        steps[name] = facts[name]
    for name in ("loss", "mean_abs_grad", "mean_abs_weight"):
        steps[name] = np.nan
    steps["epoch"] = steps["batch"] = b.UNKNOWN
    steps["finite"] = np.isfinite(norms[:, 0]).all(axis=1)
    steps["global_norm"] = b.global_norm(norms[:, 0])
    steps["applied_norm"] = b.global_norm(norms[:, -1])
    return steps


def _gradient_details(totals: Floats, norms: Floats, sizes: Floats) -> Records:
    details = np.zeros(totals.shape[:-1], b.GRADIENT_DETAIL)
    for column, stat in enumerate(GRADIENT_STATS):
        details[stat.name] = stat.finish(totals[..., column], sizes)
        if stat.total == "largest":  # whether a maximum notices a NaN depends on the device
            details[stat.name][np.isnan(norms)] = np.nan
    details["top_exponent"] = totals[..., len(GRADIENT_STATS)]
    details["histogram"] = totals[..., len(GRADIENT_STATS) + 1 :]
    return details


def _weight_details(totals: Floats, sizes: Floats) -> Records:
    details = np.zeros(totals.shape[:-1], b.WEIGHT_DETAIL)
    for column, stat in enumerate(WEIGHT_STATS):
        total = totals[..., column]
        details[stat.name] = np.where(total == ABSENT, ABSENT, stat.finish(total, sizes))
    return details


def _mean(values: Floats, counted: Records) -> Floats:
    means: Floats = np.where(counted, values, 0).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
    return means
