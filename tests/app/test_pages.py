import re

import numpy as np
import pandas as pd
from playwright.sync_api import expect

import gradwatch as gw
from gradwatch.events.manifest import OptimizerInfo
from gradwatch.events.stats import STATS
from tests.synthetic import Attempt, steady, write_log, write_run


def test_the_nan_is_traced_to_its_source_on_every_page(visitor, folder):
    norms = steady(120, 6)
    norms[70, 2] = norms[71:] = np.nan
    write_run(folder, norms, chain=[gw.GlobalNormClip(2.5)], loss=np.linspace(2, 1, 120))
    visitor.open(run=folder.name)
    expect(visitor.page.locator(".gw-verdict")).to_contain_text("dense_1/kernel, at step 70")
    assert visitor.traces("global-norm")["NaN or Inf"]["x"][0] == 70
    expect(visitor.chart("global-norm")).to_contain_text("clip at 2.5")
    assert {"gradient", "weight"} <= set(visitor.traces("mean-abs"))
    assert visitor.traces("loss")["loss"]["y"][0] == 2

    visitor.go_to("Non-finite")
    tiles = visitor.page.locator(".gw-tile")
    for fact in ("Failed firstdense_1/kernel", "clean layerdense_2", "Spread byGlobalNormClip"):
        expect(tiles.filter(has_text=fact)).to_have_count(1)
    visitor.reads("Yes, 6 variables")
    assert "NaN or Inf" in visitor.traces("lead-up")
    assert pd.read_csv(visitor.download("incidents.csv"))["first step"].tolist() == [70]

    visitor.go_to("Variables")
    expect(visitor.rows("heatmap")).to_have_count(6)
    assert visitor.traces("distribution")


def test_the_view_is_in_the_url_and_survives_pages_reload_and_back(visitor, folder):
    write_run(folder, steady(200, 6))
    visitor.open("Variables", run=folder.name)
    visitor.type("Variables", ".*/bias")
    expect(visitor.rows("heatmap")).to_have_count(3)
    visitor.settles()
    visitor.drag("heatmap", (0.25, 0.02), (0.5, 0.98))
    expect(visitor.page).to_have_url(re.compile("steps="))
    first, last = map(int, visitor.view["steps"][0].split("-"))
    assert abs(first - 50) <= 2
    assert abs(last - 100) <= 2
    expect(visitor.sidebar).to_contain_text("Show all steps")

    visitor.go_to("Overview")
    visitor.page.reload()
    visitor.arrives_at("Overview")
    assert visitor.traces("global-norm")["global norm"]["x"] == list(range(first, last + 1))
    assert visitor.view["match"] == [".*/bias"]
    visitor.sidebar.get_by_role("button", name="Show all steps").click()
    expect(visitor.sidebar).not_to_contain_text("Show all steps")
    visitor.settles()
    visitor.page.go_back()
    expect(visitor.sidebar).to_contain_text("Show all steps")


def test_the_slider_and_a_drag_along_a_line_choose_steps(visitor, folder):
    write_run(folder, steady(101))
    visitor.open(run=folder.name)
    visitor.sidebar.get_by_role("slider").first.press("ArrowRight")
    expect(visitor.page).to_have_url(re.compile("steps=1-(&|$)"))
    expect(visitor.sidebar).to_contain_text("Show all steps")
    visitor.settles()
    visitor.drag("global-norm", (0.5, 0.5), (0.8, 0.5))
    expect(visitor.page).to_have_url(re.compile(r"steps=5\d-8\d"))


def test_a_thousand_variables_are_grouped_and_can_be_drilled_into(visitor, folder):
    layers = [f"block_{block}/layer_{layer}" for block in range(25) for layer in range(20)]
    names = [f"{layer}/{kind}" for layer in layers for kind in ("kernel", "bias")]
    write_run(folder, steady(30, 1000), names=names)
    visitor.open("Variables", run=folder.name)
    visitor.sees_rows("heatmap", [f"block_{block} (40)" for block in range(25)])
    visitor.choose("Drill down", "block_7")
    visitor.sees_rows("heatmap", names[280:320])
    visitor.page.get_by_role("tab", name="Table").click()
    assert pd.read_csv(visitor.download("variables.csv"))["variable"].tolist() == names[280:320]
    visitor.page.get_by_role("button", name="All layers").click()
    expect(visitor.rows("heatmap")).to_have_count(25)
    visitor.settles()
    visitor.drag("heatmap", (0.01, 0.01), (0.99, 0.11))
    expect(visitor.page).to_have_url(re.compile("depth=0-119"))


def test_stat_tap_variables_and_step_can_be_chosen(visitor, folder):
    norms = steady(50)
    write_run(folder, norms, chain=[gw.ScaleGradient([(".*", 3)], verbose=False)])
    visitor.open("Variables", run=folder.name, var="dense_1/bias")
    visitor.choose("Tap", "applied")
    visitor.reads("Gradient norm at 'applied' of the chosen")
    visitor.settles()
    np.testing.assert_allclose(visitor.traces("lines")["dense_1/bias"]["y"], 3 * norms[:, 3], 1e-6)
    visitor.choose("Stat", "Weight norm")
    visitor.reads("Weight norm")
    visitor.open("Variables", run=folder.name, tab="depth", step=17)
    assert visitor.traces("depth")["kernel"]["y"] == norms[17, ::2].tolist()
    visitor.page.get_by_role("tab", name="Table").click()
    grid = visitor.page.get_by_test_id("stDataFrame")
    expect(grid.locator("td", has_text="dense_0/kernel")).to_be_attached()
    grid.click(position={"x": 16, "y": 50}, delay=100)
    expect(visitor.page).to_have_url(re.compile("var=dense_0%2Fkernel"))


def test_each_stat_selector_says_what_its_stats_mean(visitor, folder):
    write_run(folder, steady())
    for title, tab in [("Variables", "time"), ("Compare", "variable"), ("Compare", "all")]:
        visitor.open(title, run=folder.name, tab=tab)
        visitor.page.get_by_role("button", name="Help for Stat").hover()
        for stat in STATS.values():
            expect(visitor.page.get_by_role("tooltip")).to_contain_text(
                f"{stat.label}: {stat.meaning}"
            )
        visitor.page.mouse.move(0, 0)


def test_rules_show_what_hit_whom_and_what_else_would(visitor, folder):
    norms = np.full((100, 4), 0.5)
    norms[:25] = 5
    scales = gw.ScaleGradient([("dense_0/.*", 2), (".*/W", 3)], verbose=False)
    write_run(folder, norms, chain=[gw.GlobalNormClip(50), scales])
    visitor.open("Rules", run=folder.name)
    visitor.reads("1. ScaleGradient('dense_0/.*': 2, '.*/W': 3)")
    visitor.reads("try '.*/kernel'")
    expect(visitor.chart("rule-matrix").get_by_text("2, 100%")).to_have_count(2)
    visitor.type("Try a global clip at", "2")
    visitor.reads("25 of 100")
    visitor.reads("Their median factor0.2")
    visitor.type("Try a pattern", ".*/bias")
    visitor.reads("It matches 2 of 4 variables")
    visitor.page.get_by_text("As a table").click()
    assert "unmatched" in pd.read_csv(visitor.download("rules.csv"))["status"].tolist()


def test_a_stage_has_the_same_number_on_every_page_as_in_the_rules_table(visitor, folder):
    norms = steady(30)
    norms[20, 1] = np.nan
    scales = gw.ScaleGradient((".*/W", 3), verbose=False)
    write_run(folder, norms, chain=[scales, gw.GlobalNormClip(5)])
    rules = gw.open_run(folder).rules()
    stages = dict(zip(rules["processor"], rules["stage"], strict=True))
    assert stages == {"ScaleGradient": 0, "GlobalNormClip": 1}
    visitor.open("Rules", run=folder.name)
    visitor.reads("Stage 0, ScaleGradient")
    for processor, stage in stages.items():
        expect(visitor.page.locator(".gw-chain")).to_contain_text(f"{stage}. {processor}")
        expect(visitor.chart("rule-matrix")).to_contain_text(f"{stage}. {processor}")
    visitor.go_to("Non-finite")
    visitor.reads("Spread byGlobalNormClip, stage 1")
    expect(visitor.chart("along-chain")).to_contain_text("1. GlobalNormClip")


def test_the_sidebar_stays_as_it_is_when_the_page_changes(visitor, folder):
    write_run(folder, steady())
    visitor.open(run=folder.name)
    visitor.sidebar.get_by_text("Follow training").click()
    following = visitor.sidebar.get_by_label("Follow training")
    expect(following).not_to_be_checked()
    visitor.go_to("Variables")
    expect(visitor.rows("heatmap")).to_have_count(4)
    expect(following).not_to_be_checked()


def test_runs_are_compared_and_picked(visitor, folder):
    write_run(folder / "a", steady(), chain=[gw.GlobalNormClip(5)])
    write_run(folder / "b", steady() * 10, optimizer=OptimizerInfo("Adam"))
    a, b = f"{folder.name}/a", f"{folder.name}/b"
    visitor.open("Compare", run=a, **{"with": b})
    differences = visitor.page.locator(".gw-table")
    expect(differences).to_contain_text("chainGlobalNormClip(global_norm=5.0)none")
    expect(differences).to_contain_text("optimizerSGDAdam")
    assert len(visitor.traces("global_norm")) == 2
    visitor.page.get_by_role("tab", name="One variable").click()
    ours, theirs = sorted(trace["y"] for trace in visitor.traces("variable").values())
    np.testing.assert_allclose(theirs, np.multiply(ours, 10), 1e-6)
    visitor.page.get_by_role("tab", name="Variable by variable").click()
    assert len(visitor.traces("depth")) == 2
    medians = pd.read_csv(visitor.download("medians.csv"), index_col=0)
    np.testing.assert_allclose(medians.iloc[:, 0], np.median(steady(), axis=0))
    visitor.choose("Run", b)
    expect(visitor.page.locator(".gw-title")).to_have_text(b)
    assert visitor.view["run"] == [b]


def test_a_restart_is_marked_and_its_abandoned_nan_is_kept(visitor, folder):
    norms = steady(60)
    norms[50:, 1] = np.nan
    write_run(folder, norms)
    write_run(folder, steady(60), first_step=40)
    visitor.open(run=folder.name)
    expect(visitor.chart("global-norm")).to_contain_text("restart")
    assert visitor.traces("global-norm")["NaN or Inf"]["x"][0] == 50
    visitor.page.get_by_role("link", name="Evidence").first.click()
    visitor.reads("A restart replaced it.")


def test_a_log_with_no_gradients_shows_its_loss_and_how_to_record(visitor, folder):
    write_log(folder, {"loss": [3, 2, 1, np.nan, np.nan]})
    visitor.open(run=folder.name)
    visitor.reads("gradwatch.GradWatch(logdir)")
    assert visitor.traces("loss")["NaN or Inf"]["x"] == [3, 4]
    visitor.page.get_by_role("link", name="Evidence").click()
    visitor.arrives_at("Non-finite")
    assert visitor.traces("scalar")["NaN or Inf"]["x"] == [3, 4]


def test_a_live_run_gains_steps_and_findings_and_spares_half_typed_text(visitor, folder):
    attempt = Attempt(folder).phase(steady(20))
    visitor.open(run=folder.name)
    visitor.reads("No problems found")
    box = visitor.sidebar.get_by_role("textbox", name="Variables")
    box.fill("dense_")
    attempt.steps(steady(10) * [1, 1, np.nan, 1])
    visitor.reads("steps 0 to 29")
    visitor.reads("NaN or Inf in dense_1/kernel, at step 20")
    expect(box).to_have_value("dense_")


def test_long_names_fit_the_window_and_text_follows_the_theme(visitor, folder):
    names = [f"{'shared_prefix/' * 5}layer_{n}/{'inner_module/' * 5}kernel" for n in range(3)]
    norms = steady(30, 3)
    norms[9, 1] = np.nan
    write_run(folder, norms, names=names)
    visitor.page.emulate_media(color_scheme="dark")
    visitor.open(run=folder.name)
    for title in ("Non-finite", "Variables"):
        assert visitor.main.evaluate("main => main.scrollWidth <= main.clientWidth")
        visitor.go_to(title)
    visitor.sees_rows("heatmap", ["layer_0", "layer_1", "layer_2"])
    assert visitor.chart("heatmap").locator(".nsewdrag").bounding_box()["width"] > 600
    fill = visitor.rows("heatmap").first.evaluate("label => getComputedStyle(label).fill")
    assert min(map(int, re.findall(r"\d+", fill)[:3])) > 200
