import pandas as pd
from playwright.sync_api import expect

from tests.app.browser import PATIENCE
from tests.synthetic import Attempt, layer_names, steady


def test_runs_are_sorted_ticked_and_compared(visitor, folder):
    """Other tests' runs are on the same server, and have no such metric."""
    attempts = {}
    for number, score in enumerate([2, 3, 1]):
        names = layer_names(12)[4 * number :][:4]
        attempts[number] = Attempt(folder / str(number)).phase(steady(20) * score, names=names)
        attempts[number].scalars(9, val_sorted=score)
    page, name = visitor.page, f"{folder.name}/{{}}".format
    page.goto(f"{visitor.address}/runs?sort=val_sorted")
    visitor.arrives_at("Runs")
    expect(page.get_by_test_id("stProgress")).to_have_count(0, timeout=5 * PATIENCE)
    rows = page.locator("[role=grid] tbody tr")
    expect(rows.first).to_contain_text(name(2))
    for row, link in enumerate(["Open the run", "Compare 2 runs"]):
        visitor.settles()
        page.locator(".dvn-scroller").click(position={"x": 16, "y": 50 + 35 * row}, delay=100)
        visitor.reads(link)
    assert (visitor.view["sort"], visitor.view["pick"]) == (["val_sorted"], [name(2), name(0)])

    # The rows change places, and the ticks stay with their runs.
    attempts[1].scalars(19, val_sorted=0)
    expect(rows.first).to_contain_text(name(1))
    assert pd.read_csv(visitor.download("runs.csv"))["val_sorted"][:3].tolist() == [0, 1, 2]
    page.get_by_role("link", name="Compare 2 runs").click()
    visitor.arrives_at("Compare")
    drawn = {label[-1]: trace["y"] for label, trace in visitor.traces("metric-0").items()}
    assert drawn == {"2": [1], "0": [2]}
    page.get_by_role("tab", name="Variable by variable").click()
    visitor.reads("dense_4/kernel is dense_0/kernel there")
    assert pd.read_csv(visitor.download("medians.csv"))["ratio"].tolist() == [2] * 4
