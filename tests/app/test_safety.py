import csv

import numpy as np
from playwright.sync_api import expect

import gradwatch as gw
from tests.app.visitor import PAGES
from tests.synthetic import steady, write_log, write_run

HTML = "<img src=x onerror=document.title=1><b>b</b>"
MARKDOWN = "**bold** [a](b) ![i](i.png) :red[r] $x$"
FORMULAS = ["=1+1", "+a", "-b", "@c"]


def assert_only_text(visitor):
    expect(visitor.main.locator("img, b, em, .katex, a[href='b']")).to_have_count(0)
    expect(visitor.main.locator("strong", has_text="bold").filter(has_not_text="**")).to_have_count(
        0
    )
    expect(visitor.main.locator("svg tspan[style*=bold], svg a")).to_have_count(0)


def test_names_and_patterns_from_files_stay_text(visitor, folder):
    names = [f"{HTML}/k", MARKDOWN, "\x1b[31mred", "<b>%{x}</b>", *FORMULAS]
    norms = steady(40, len(names))
    norms[20, :2] = np.nan
    chain = [gw.ScaleGradient([("<b>no</b>", 2)], verbose=False), gw.SummaryGradient(name=HTML)]
    run = folder / "**run** <b>"
    write_run(run, norms, names=names, chain=chain)
    visitor.open(run=f"{folder.name}/{run.name}", var=names[:4])
    visitor.reads(HTML)
    visitor.reads(MARKDOWN)
    for title in [*list(PAGES)[2:], "Variables"]:
        assert_only_text(visitor)
        visitor.go_to(title)
    assert_only_text(visitor)
    visitor.sees_rows("heatmap", ["\\x1b[31mred", "<b>%{x}</b>"])

    visitor.page.get_by_role("tab", name="Table").click()
    with visitor.download("variables.csv").open() as file:
        assert [row[0] for row in csv.reader(file)][-4:] == [f"'{name}" for name in FORMULAS]
    visitor.page.get_by_test_id("stDataFrame").hover()
    unguarded = visitor.page.locator('button[aria-label^="Download as CSV"]')
    expect(unguarded).to_have_count(1)
    expect(unguarded).to_be_hidden()


def test_tags_from_files_stay_text(visitor, folder):
    write_log(folder, {HTML: [1, np.nan], MARKDOWN: [1, np.nan]})
    visitor.open(run=folder.name, scalar=MARKDOWN)
    expect(visitor.chart("scalar")).to_contain_text(MARKDOWN)
    assert_only_text(visitor)
    visitor.go_to("Non-finite")
    assert_only_text(visitor)


def test_nothing_outside_the_start_folder_is_read(visitor, folder, tmp_path):
    write_run(folder, steady())
    outside = tmp_path / "private run"
    write_run(outside, steady(), names=["secret/a", "secret/b", "secret/c", "secret/d"])
    command = f"gradwatch serve '{outside}'"
    visitor.open("Variables", run=f"{folder}/../../{tmp_path.name}/{outside.name}", logdir=outside)
    visitor.reads(command)
    expect(visitor.main).not_to_contain_text("secret")

    visitor.sidebar.get_by_text("Other logs").click()
    visitor.type("Open a path", f'"{folder}/"')
    expect(visitor.page.locator(".gw-title")).to_have_text(folder.name)
    visitor.settles()
    visitor.type("Open a path", str(outside))
    visitor.reads(command)

    visitor.open("Compare", run=folder.name, **{"with": outside})
    expect(visitor.main).not_to_contain_text("private")


def test_a_bad_pattern_gets_a_message_and_the_page_still_draws(visitor, folder):
    write_run(folder, steady(10, 2), names=["a" * 60 + "!", "dense/kernel"])
    visitor.open("Variables", run=folder.name)
    for pattern, message in [
        ("*/kernel", "not a valid regular expression"),
        ("(a|aa)+", "takes too long"),
        ("(a+)+b", "matches none of 2 variables"),
        ("kernel", "try '.*/kernel'"),
    ]:
        visitor.type("Variables", pattern)
        visitor.reads(message)
        visitor.settles()
        expect(visitor.rows("heatmap")).to_have_count(2)
    visitor.open("Rules", run=folder.name, **{"try": "(a|aa)+"})
    visitor.reads("takes too long")
    visitor.open(run=folder.name, tag="(")
    visitor.reads("not a valid regular expression")


def test_nonsense_in_the_url_is_ignored(visitor, folder):
    write_run(folder, steady(), chain=[gw.GlobalNormClip(5)])
    names = ["var", "stat", "at", "pool", "attempt", "tab", "finding", "scalar", "with", "clip"]
    view = dict.fromkeys(names, "nan") | {"steps": "900-5", "depth": "7-", "step": "9" * 18}
    for title, chart in [("Variables", "heatmap"), ("Rules", "clip")]:
        visitor.open(title, run=folder.name, **view)
        assert visitor.traces(chart)
        expect(visitor.main.locator(".gw-error")).to_have_count(0)
