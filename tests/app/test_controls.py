"""The controls, in the hands of someone who is slow, quick or careless."""

import re

import pandas as pd
from playwright.sync_api import expect

from tests.charts.test_layers import write_probes
from tests.synthetic import Attempt, steady, write_log, write_run


def test_a_slow_drag_of_the_slider_outlasts_a_growing_run(visitor, folder):
    attempt = Attempt(folder).phase(steady(101))
    visitor.open(run=folder.name)
    box, mouse = visitor.sidebar.get_by_role("slider").first.bounding_box(), visitor.page.mouse
    left, width, y = box["x"] + 7, box["width"] - 14, box["y"] + box["height"] / 2
    mouse.move(left, y)
    mouse.down()
    mouse.move(left + width / 4, y, steps=2)
    attempt.steps(steady(100))
    visitor.reads("steps 0 to 200")
    visitor.settles()
    mouse.move(left + width / 2, y, steps=2)
    mouse.up()
    expect(visitor.page).to_have_url(re.compile("steps=(49|50|51)-(&|$)"))
    expect(visitor.sidebar.locator("output")).to_contain_text("to 200")

    # Each answer comes back while more keys are being pressed.
    visitor.sidebar.get_by_role("slider").last.focus()
    for _ in range(4):
        visitor.page.keyboard.press("ArrowLeft")
        visitor.page.keyboard.press("ArrowLeft")
        visitor.page.wait_for_timeout(400)
    expect(visitor.page).to_have_url(re.compile(r"steps=\d+-192"))
    visitor.sidebar.get_by_role("button", name="Show all steps").click()
    expect(visitor.sidebar.locator("output")).to_have_text("0 to 200")


def test_each_back_goes_back_even_from_an_address_that_names_no_run(visitor, folder):
    write_run(folder, steady())
    visitor.open()
    first = visitor.page.url
    visitor.go_to("Layers")
    assert "run" in visitor.view
    visitor.page.go_back()
    visitor.arrives_at("Overview")
    assert visitor.page.url == first
    visitor.page.go_back()
    expect(visitor.page).to_have_url("about:blank")


def test_a_tick_stays_with_its_variable_and_the_download_says_what_it_is_of(visitor, folder):
    write_run(folder, steady(20, 6))
    visitor.open("Variables", run=folder.name, tab="table", stat="rms")
    grid = visitor.page.get_by_test_id("stDataFrame")
    grid.click(position={"x": 16, "y": 215}, delay=100)
    expect(visitor.page).to_have_url(re.compile("var=dense_2%2Fbias"))
    visitor.settles()
    visitor.type("Variables", "'.*/kernel' ")
    expect(visitor.rows("heatmap")).to_have_count(3)
    visitor.settles()
    grid.click(position={"x": 16, "y": 50}, delay=100)
    expect(visitor.page).to_have_url(re.compile("var=dense_2%2Fbias&var=dense_0%2Fkernel&match"))
    visitor.settles()
    visitor.type("Variables", "dense_2/.*")
    expect(visitor.rows("heatmap")).to_have_count(2)
    visitor.settles()
    grid.click(position={"x": 16, "y": 83}, delay=100)
    expect(visitor.page).to_have_url(re.compile("rms&var=dense_0%2Fkernel&match"))
    visitor.settles()
    with visitor.page.expect_download() as download:
        visitor.page.get_by_role("button", name="Download variables.csv").click()
    assert download.value.suggested_filename == f"variables_{folder.name[-60:]}_rms_raw.csv"
    table = pd.read_csv(download.value.path())
    assert table[["run", "stat", "tap"]].to_numpy().tolist() == [[folder.name, "rms", "raw"]] * 2


def test_a_tag_pattern_may_be_a_glob_and_a_broken_one_hides_nothing(visitor, folder):
    write_log(folder, {"fc/norm/value": [1, 2], "out/norm/value": [3, 4]})
    visitor.open("Variables", run=folder.name, tag="(oops")
    visitor.reads("It is left out.")
    visitor.type("Add a tag pattern", "*/norm/value ")
    visitor.sees_rows("heatmap", ["fc", "out"])


def test_layers_opens_on_the_layer_stat_and_step_of_its_address(visitor, folder):
    sizes = steady(3, 60)
    attempt = Attempt(folder).phase(steady(30), names=list("abcd")).steps(steady(1) * float("nan"))
    write_probes(attempt, [0, 10, 29], sizes, dead_fraction=[n / 100 for n in range(60)])
    visitor.open("Layers", run=folder.name, layer=["h.1.mlp", "h.2"], stat="dead_fraction", step=12)
    lines = visitor.traces("layer-lines")
    assert (lines["h.1.mlp"]["y"], lines["h.2"]["x"]) == ([0.04] * 3, [0, 10, 29])
    visitor.reads("The data at step 10")
    visitor.reads("at step 29, before gradients failed at step 30")
    visitor.choose("Drill down", "h.3")
    visitor.sees_rows("layers", ["h.3.attn", "h.3.mlp", "h.3"])
    assert visitor.view["layers"] == ["9-11"]
    visitor.type("Variables", "h.[12].mlp")
    visitor.sees_rows("layers", ["h.1.mlp", "h.2.mlp"])
    expect(visitor.main).not_to_contain_text("matches none")
