"""What `SummaryGradient` writes for stock TensorBoard, and what `PrintGradient` prints."""

import math

from gradwatch.chain.problems import tell
from gradwatch.events import tags
from gradwatch.events.block import ABSENT
from gradwatch.events.records.writer import EventWriter, Histogram
from gradwatch.recording.writing.blocks import Steps


def write_summaries(writer: EventWriter, steps: Steps) -> None:
    if not steps.summaries:
        return
    rows = {int(call): row for row, call in enumerate(steps.facts["call"])}
    columns = {variable.name: column for column, variable in enumerate(steps.manifest.variables)}
    for stage, call, by_name in (summary for summary in steps.summaries if summary.call in rows):
        prefix = tags.summary_prefix(sum(bool(other.tap) for other in steps.manifest.chain[:stage]))
        scalars, histograms = {}, {}
        for name, values in by_name.items():
            size = steps.manifest.variables[columns[name]].size
            if not size or steps.block.norms[stage][rows[call], columns[name]] == ABSENT:
                continue
            low, high, total, norm, *counts = values.tolist()
            scalars[f"{prefix}/{name}/rms"] = norm / math.sqrt(size)
            if math.isfinite(norm) and (sampled := sum(counts)):
                counts = [count * size / sampled for count in counts] if low < high else [size]
                histogram = Histogram(low, high, size, total, norm * norm, counts)
                histograms[f"{prefix}/{name}-grad"] = histogram
        step, wall_time = steps.block.steps[["step", "wall_time"]][rows[call]].tolist()
        writer.add_scalars(step, wall_time, scalars)
        writer.add_histograms(step, wall_time, histograms)


def print_gradients(steps: Steps) -> None:
    for stage, by_step in zip(steps.manifest.chain, steps.block.norms, strict=False):
        if stage.kind != "PrintGradient":
            continue
        hits = set(stage.hits)
        lines = [
            f"step {step}: {variable.name} norm {norm:.6g} "
            f"rms {norm / math.sqrt(variable.size or 1):.6g}"
            for step, norms in zip(steps.block.steps["step"], by_step, strict=True)
            for variable, norm in zip(steps.manifest.variables, norms.tolist(), strict=True)
            if variable.name in hits and norm != ABSENT
        ]
        if lines:
            tell("\n".join(lines))
