"""Prints the scores of both parts, and every miss."""

from pathlib import Path
from typing import Annotated

import typer

from suite import held_out, live, skipping, tuning
from suite.scoring import Result, evaluate, score

PARTS = {"tuning": tuning, "held-out": held_out}


def main(
    part: Annotated[list[str] | None, typer.Argument(help="tuning or held-out.")] = None,
    cache: Annotated[Path, typer.Option(help="Keeps the runs. Delete it to train again.")] = Path(
        "~/.cache/gradwatch-suite"
    ),
    verbose: Annotated[bool, typer.Option(help="List the right answers too.")] = False,
    every_step: Annotated[bool, typer.Option(help="Check live after every step: hours.")] = False,
) -> None:
    """Train the suite's runs, unless they are in the cache, and score the checks on them."""
    if unknown := set(part or ()) - set(PARTS):
        raise typer.BadParameter(f"There is no part named {unknown.pop()!r}.")
    for name in part or PARTS:
        results, folder = [], cache.expanduser() / name
        for case in PARTS[name].FAULTY + PARTS[name].HEALTHY:
            results.append(result := evaluate(case, folder))
            if verbose or not (result.confirmed and result.right):
                print(_line(result), flush=True)
        found, faulty = score(results, faulty=True)
        quiet, healthy = score(results, faulty=False)
        print(f"{name}: the cause first on {found} of {faulty} faulty runs")
        print(f"{name}: no warning on {quiet} of {healthy} healthy runs")
        is_faulty = {folder / r.case.name: bool(r.case.kinds) for r in results if r.confirmed}
        for line in skipping.report(run for run in is_faulty if not is_faulty[run]):
            print(f"{name}: {line}")
        for line in live.report(is_faulty, every_step):
            print(f"{name}: {line}", flush=True)


def _line(result: Result) -> str:
    verdict = "right" if result.right else "MISS"
    if not result.confirmed:
        verdict = "not scored, since training did not go as labelled"
    said = [f"{f.severity} {f.kind} at {f.step} {f.variables[:1]}" for f in result.findings]
    return f"  {result.case.name}: {verdict}: {'; '.join(said) or 'no findings'}"


typer.run(main)
