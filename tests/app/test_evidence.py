"""From each kind of finding, one click leads to a chart that shows it."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from playwright.sync_api import expect

import gradwatch as gw
from gradwatch.chain.plan import Rule, Stage
from gradwatch.checks.registry import KINDS
from gradwatch.events.block import ABSENT, Outcome
from gradwatch.events.manifest import OptimizerInfo
from tests.probed import FALLING, SOURCE, probe, write_forward_nan, write_probed
from tests.synthetic import Attempt, layer_names, steady, write_run

STEPS = 300
STUCK = np.full(STEPS, 2.3)
OWN_CLIP = Stage("clipnorm", {"threshold": 0.5}, (Rule(".*", hits=tuple(layer_names(6))),))


def changed(where, value):
    norms = steady(STEPS, 6)
    norms[where] = value
    return norms


def scaled(*rows):
    return [gw.ScaleGradient(list(rows), verbose=False)]


def run_of(norms=None, **options):
    return lambda folder: write_run(folder, steady(STEPS, 6) if norms is None else norms, **options)


def resumed_with_another_clip(folder):
    write_run(folder, steady(), chain=[gw.GlobalNormClip(50)])
    write_run(folder, steady(), chain=[gw.GlobalNormClip(70)], first_step=100)


def with_a_bad_byte(folder):
    file = write_run(folder, steady(STEPS), block_steps=20)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def with_a_hole(folder):
    Attempt(folder).phase(steady()).steps(steady(), first_step=200)


def written_twice_at_once(folder):
    for seed in (0, 1):
        write_run(folder, steady(seed=seed), wall_time=np.arange(100) + seed)


def probed(*probes):
    return lambda folder: write_probed(folder, *probes)


class Walk(NamedTuple):
    write: object
    page: str
    # A CSS class, and text that must be in it.
    place: str
    shows: str
    variable: str | None = None
    step: int | None = None
    layer: str | None = None


LATE = np.arange(STEPS) >= 200
GROWTH = 1.2 ** np.maximum(0, np.arange(STEPS) - 200)[:, None]
WALKS = {
    "non_finite": Walk(
        run_of(changed(np.s_[150, 2], np.nan)),
        "Non-finite", "st-key-chart-along-chain", "Step 150", "dense_1/kernel", 150,
    ),
    "spike": Walk(
        run_of(changed(np.s_[150, 2], 1e3)),
        "Variables", "st-key-chart-lines", "dense_1/kernel", "dense_1/kernel", 150,
    ),
    "exploding": Walk(
        run_of(steady(STEPS, 6) * GROWTH * [9, 1, 1, 1, 1, 1]),
        "Variables", "st-key-chart-lines", "dense_0/kernel", "dense_0/kernel", 250,
    ),
    "vanishing": Walk(
        run_of(steady(STEPS, 6) * [1e-9, 1e-9, 1e-5, 1e-5, 1, 1], loss=STUCK),
        "Variables", "st-key-chart-depth", "by depth", "dense_0/kernel", 0,
    ),
    "dead": Walk(
        run_of(changed(np.s_[200:, :4], 0), loss=STUCK),
        "Variables", "st-key-chart-lines", "dense_1/kernel", "dense_1/kernel", 200,
    ),
    "no_gradient": Walk(
        run_of(changed(np.s_[:, 0], ABSENT)),
        "Variables", "st-key-chart-heatmap", "A blank had no gradient", "dense_0/kernel",
    ),
    "update_ratio": Walk(
        run_of(loss=STUCK, details={"update_norm": 4.0}),
        "Variables", "st-key-chart-heatmap", "Update-to-weight ratio",
    ),
    "always_clipped": Walk(
        run_of(chain=[gw.GlobalNormClip(0.01)], loss=STUCK),
        "Rules", "st-key-chart-clip", "this run: 0.01",
    ),
    "skipped_spikes": Walk(
        run_of(changed(150, 1e3), chain=[gw.SkipSpikes()], outcome=2 * (np.arange(STEPS) == 150)),
        "Rules", "st-key-chart-skips", "SkipSpikes skipped 1 update",
    ),
    "scale_cancelled": Walk(
        run_of(chain=scaled(("dense_0/.*", 0.1)), optimizer=OptimizerInfo("Adam")),
        "Rules", "st-key-chart-rule-matrix", "0.1, 100%", "dense_0/kernel",
    ),
    "unmatched_pattern": Walk(
        run_of(chain=scaled((".*/W", 2))), "Rules", "st-key-chart-rule-matrix", "matches nothing"
    ),
    "shadowed_pattern": Walk(
        run_of(chain=scaled((".*/bias", 2), ("dense_1/bias", 3))),
        "Rules", "st-key-chart-rule-matrix", "shadowed", "dense_1/bias",
    ),
    "loss_scale": Walk(
        run_of(
            changed(np.s_[200:], np.inf),
            outcome=np.where(LATE, Outcome.OVERFLOW, Outcome.APPLIED),
            loss_scale=2.0 ** (15 - LATE.cumsum()),
        ),
        "Overview", "st-key-chart-loss-scale", "Loss scale", step=200,
    ),
    "chain_changed": Walk(
        resumed_with_another_clip, "Rules", "gw-banner", "became GlobalNormClip(global_norm=70.0)"
    ),
    "damaged_file": Walk(with_a_bad_byte, "Overview", "st-key-table-damage", "checksum"),
    "clip_exceeded": Walk(
        run_of(chain=[OWN_CLIP], after={0: steady(STEPS, 6)}),
        "Variables", "st-key-chart-lines", "at 'applied'",
    ),
    "missing_steps": Walk(with_a_hole, "Overview", "st-key-chart-global-norm", "missing"),
    "overlapping_writers": Walk(
        written_twice_at_once, "Overview", "st-key-chart-global-norm", "another writer"
    ),
    "non_finite in the loss alone": Walk(
        lambda folder: write_forward_nan(folder, in_gradients=False),
        "Non-finite", "st-key-chart-failed-loss", "NaN or Inf", step=150,
    ),
    "loss_spike": Walk(
        run_of(loss=np.where(np.arange(STEPS) == 150, 9, FALLING)),
        "Overview", "st-key-chart-loss", "Each step's own loss", step=150,
    ),
    "not_learning": Walk(
        probed(probe(0), probe(299)), "Overview", "st-key-chart-loss", "Each step's own loss"
    ),
    "dead_units": Walk(
        probed(probe(0), probe(200, dead_fraction=0.9), probe(299, dead_fraction=0.97)),
        "Layers", "st-key-chart-layer-depth", "dead units by depth at step 299", layer="dense_1",
    ),
    "saturated": Walk(
        probed(probe(0), probe(299, activation="tanh", saturated_fraction=0.95)),
        "Layers", "st-key-chart-layer-lines", "saturated units of the chosen", layer="dense_1",
    ),
    "saturated attention": Walk(
        probed(probe(0, max_logit=3.0), probe(299, max_logit=900.0)),
        "Layers", "st-key-chart-layer-lines", "attention logit of the chosen", layer="dense_1",
    ),
    "data_scale": Walk(
        probed(probe(0, inputs=1000.0), probe(299)),
        "Layers", "gw-heading", "The data at step 0", layer="dense_0",
    ),
    "loss_mismatch": Walk(
        probed(probe(0, head="sigmoid")), "Layers", "gw-tile", "sigmoid", layer="dense_2"
    ),
}  # fmt: skip


def test_every_kind_of_finding_has_a_walk():
    assert {name.split()[0] for name in WALKS} == set(KINDS)


@pytest.mark.parametrize("name", WALKS)
def test_a_finding_links_to_its_evidence(visitor, folder, name):
    walk, kind = WALKS[name], name.split()[0]
    walk.write(folder)
    finding = next(f for f in gw.diagnose(gw.open_run(folder)) if f.kind == kind)
    visitor.open(run=folder.name)
    card = visitor.page.locator(f'[class*="st-key-finding-"][class*="-{kind}"]').first
    expect(card).to_contain_text(finding.message)
    card.get_by_role("link", name="Evidence").click()

    expect(visitor.page.locator(".gw-verdict")).to_have_count(0)
    visitor.arrives_at(walk.page)
    visitor.reads(finding.message)
    expect(visitor.page.locator(f".{walk.place}").first).to_contain_text(walk.shows)
    if walk.variable:
        assert walk.variable in visitor.view["var"]
    expect(visitor.page.locator(".gw-banner.gw-ok")).to_have_count(0)
    if walk.layer:
        assert visitor.view["layer"][0] == walk.layer
    if walk.step is not None:
        first, last = map(int, visitor.view.get("steps", [f"0-{STEPS}"])[0].split("-"))
        assert first <= walk.step <= last
        assert visitor.view["step"] == [str(finding.step)]


def test_narrowed_steps_survive_the_link_to_an_origin_and_a_drag_narrows_them(visitor, folder):
    write_forward_nan(folder)
    visitor.open(run=folder.name, steps="120-")
    visitor.page.get_by_role("link", name="Evidence").first.click()
    visitor.arrives_at("Non-finite")
    assert visitor.view["steps"] == ["120-"]
    origin = visitor.page.locator(".gw-origin")
    expect(origin.locator(".gw-chain")).to_have_text("inputs→dense_0→✕gain→dense_1→dense_2→loss")
    expect(origin.locator("code")).to_have_text(SOURCE)
    expect(origin).to_contain_text("OpLogRows of the batch5, 9")

    visitor.drag("global-norm", (0.1, 0.5), (0.5, 0.5))
    expect(visitor.page).to_have_url(re.compile(r"steps=12\d-13\d"))
    visitor.reads("Outside them: 1 incident")
    visitor.settles()
    assert max(visitor.traces("loss")["loss"]["x"]) < 140
    expect(origin).to_be_visible()


def test_rules_follow_the_steps_and_a_clip_of_zero_is_refused_aloud(visitor, folder):
    write_run(folder, steady(120), chain=[gw.GlobalNormClip(1)])
    write_run(folder, steady(), chain=[gw.GlobalNormClip(70)], first_step=100)
    visitor.open("Rules", run=folder.name, steps="50-99", clip="1")
    expect(visitor.chart("rule-matrix")).to_contain_text("Over steps 50 to 99")
    visitor.reads("50 of 50")
    visitor.type("Try a global clip at", "0")
    visitor.reads("A clip must be a number above 0, and 0 is not.")
    visitor.sidebar.get_by_role("button", name="Show all steps").click()
    visitor.reads("A restart replaced steps 100 to 119 of attempt 0.")
    expect(visitor.chart("rule-matrix")).to_contain_text("Over steps 100 to 199")
