"""How a run was set up, as far as its files say, and the settings on which runs differ."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from gradwatch.chain.users_stages import spelt
from gradwatch.events.block import Floats, Records
from gradwatch.runs import Run, overview
from gradwatch.runs.outline import Outline
from gradwatch.runs.reduce.chains import newest_chain

# None is a setting that is turned off. One that a run did not record is left out.
Setting = bool | int | float | str | None
Settings = Mapping[str, Setting]

# These have settings of their own, or are stages of the chain.
_SHOWN_APART = ("name", "learning_rate", "initial_lr", "clipnorm", "clipvalue", "global_clipnorm")
_IN_WORDS = ("learning_rate", "schedule", "batch_size", "parameters")
_FRAMEWORKS = ("torch", "jax", "tensorflow")


def settings_of(run: Run) -> Settings:
    """The model's size, the learning rate over the whole run, and the newest phase's optimizer."""
    outline = overview.outline(run)
    settings = _schedule(*_rates(run), outline.step_unit)
    if outline.variables:
        settings["variables"] = len(outline.variables)
        if all(variable.size is not None for variable in outline.variables):
            settings["parameters"] = sum(variable.size or 0 for variable in outline.variables)
    if not (outline.ours and outline.phases):
        return settings
    phase = outline.phases[-1]
    settings |= _batch_size(run, outline)
    # A user's clip that never acted after a restart has its name only from the phases before.
    chain = newest_chain(run)
    settings["chain"] = " → ".join(map(spelt, chain.stages if chain else phase.chain)) or "none"
    if phase.optimizer:
        # Any optimizer can decay weights. Frameworks write "no decay" as 0, as None or not at all.
        config = phase.optimizer.config | {
            "weight_decay": phase.optimizer.config.get("weight_decay") or 0.0
        }
        settings = {"optimizer": phase.optimizer.name} | settings
        settings |= {
            name: _rounded(value) if isinstance(value, float) else value
            for name, value in config.items()
            if name not in _SHOWN_APART and name not in settings
        }
    if framework := next((name for name in _FRAMEWORKS if name in phase.versions), None):
        settings["framework"] = framework
    return settings | {f"{library}_version": version for library, version in phase.versions.items()}


def differing(runs: Sequence[Settings]) -> list[str]:
    """The settings on which the runs disagree.

    That Adam has no momentum says nothing that its name does not. So a setting that a run lacks is
    a difference only if another run has it, with the same optimizer of the same framework.
    """
    alike: defaultdict[tuple[Setting, Setting], list[Settings]] = defaultdict(list)
    for run in runs:
        if "optimizer" in run:
            alike[run["optimizer"], run.get("framework")].append(run)

    def differs(name: str) -> bool:
        if len({run[name] for run in runs if name in run}) > 1:
            return True
        # A run with no probes had a batch size all the same.
        groups = alike.values() if name != "batch_size" else ()
        return any(len({run.get(name) is None for run in group}) > 1 for group in groups)

    longest_first = sorted(runs, key=len, reverse=True)
    return list(filter(differs, dict.fromkeys(name for run in longest_first for name in run)))


def differences(runs: Mapping[str, Run]) -> pd.DataFrame:
    """Settings by runs, in words, for the settings on which the runs disagree."""
    settings = [settings_of(run) for run in runs.values()]
    rows = {
        name.replace("_", " ") if name in _IN_WORDS or name.endswith("_version") else name: [
            _spelt(own, name) for own in settings
        ]
        for name in differing(settings)
    }
    if not rows.keys() & {"learning rate", "schedule"}:
        rows |= _widest_gap([*runs.values()])
    return pd.DataFrame(list(rows.values()), pd.Index(rows, name="setting"), list(runs), object)


def _spelt(settings: Settings, name: str) -> str:
    if name not in settings:
        return "not recorded" if name in _IN_WORDS or "optimizer" not in settings else ""
    value = settings[name]
    if isinstance(value, float):
        return f"{value:g}" + " at the peak" * (
            name == "learning_rate" and settings["schedule"] != "constant"
        )
    return "none" if value is None else f"{value:,}" if type(value) is int else str(value)


def _widest_gap(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Two schedules can have the same start, peak and end, and take different ways."""
    by_step = (pd.Series(rates, steps) for steps, rates in map(_rates, runs))
    rates = pd.DataFrame(dict(enumerate(by_step)))
    highest, lowest = (rates.max(axis=1).to_numpy(float), rates.min(axis=1).to_numpy(float))
    if np.allclose(highest, lowest, rtol=1e-3, atol=1e-6 * highest.max(initial=0)):
        return {}
    row = int((highest - lowest).argmax())
    step = rates.index[row]
    words = ["not recorded" if np.isnan(rate) else f"{rate:g}" for rate in rates.iloc[row]]
    return {f"learning rate at {overview.outline(runs[0]).step_unit} {step:,}": words}


def _rates(run: Run) -> tuple[Records, Floats]:
    """The steps that have a learning rate, and the rates."""
    table = run.steps()
    steps, rates = table["step"].to_numpy(), table["learning_rate"].to_numpy(np.float64)
    return steps[np.isfinite(rates)], rates[np.isfinite(rates)]


def _schedule(steps: Records, rates: Floats, unit: str) -> dict[str, Setting]:
    """`learning_rate` is the peak, and `schedule` has the way there and back."""
    if not len(rates):
        return {}
    peak = int(rates.argmax())
    settled = int(np.flatnonzero(rates != rates[-1]).max(initial=-1)) + 1
    turns = [row for row in dict.fromkeys([peak, settled]) if row]
    moves = [f"{rates[row]:.3g} at {unit} {steps[row]:,}" for row in turns]
    schedule = " → ".join([f"{rates[0]:.3g}", *moves]) if moves else "constant"
    return {"learning_rate": _rounded(rates[peak]), "schedule": schedule}


def _batch_size(run: Run, outline: Outline) -> Settings:
    """That of the newest phase's first probe, if all its inputs and targets agree on it."""
    for probe in overview.probes(run, outline.phases[-1], 1):
        given = [*probe.inputs, *probe.targets, *(head.targets for head in probe.heads)]
        sizes = {values.shape[0] for values in given if values.shape}
        if len(sizes) == 1:
            return {"batch_size": sizes.pop()}
    return {}


def _rounded(value: float) -> float:
    """A float32 holds 0.001 as 0.00100000005."""
    return float(f"{value:.6g}")
