"""How soon the dashboard answers, in a real browser: `python -m bench.viewing [PART ...]`.

The clock stops when the page has drawn, not when the server has replied. gradwatch and TensorBoard
take turns, so that a noisy machine slows both.
"""

import contextlib
import http.client
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

from bench.reading import write_run
from bench.table import AGAIN, PLAIN, Clock, Row, Spent, at_most, main, slowdown, spread, take_turns
from gradwatch.dashboard.server import LOOPBACK, address, choose_port
from tests.app.browser import WINDOW, launch

_TENSORBOARD = "from tensorboard.main import run_main; run_main()"
_HIDE_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None; "
# As long as it takes to read the verdict. The server reads ahead meanwhile.
_READING_SECONDS = 3
# In a new window, Chromium keeps a core busy for a second with pages of its own.
_NEW_WINDOW_SECONDS = 2
_BESIDE = "beside TensorFlow"
# uv installs no bytecode. Where Python may not write any either, each start would compile it all.
_BYTECODE = {
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(Path(__file__).parents[1] / ".pytest_cache" / "bytecode"),
}
# Resolves with the seconds from the next click or key to the last change that it made to the page.
_STOPWATCH = """() => {
  let start, last, ran = false;
  const app = document.querySelector("[data-testid=stApp]");
  const state = () => app.dataset.testScriptState;
  for (const type of ["click", "keydown"])
    addEventListener(type, event => { start = event.timeStamp; }, {capture: true, once: true});
  const watcher = new MutationObserver(changes => {
    if (!start) return;
    ran ||= state() === "running";
    if (changes.some(change => change.target.closest?.("[data-testid=stMain]")))
      last = performance.now();
  });
  watcher.observe(app, {subtree: true, childList: true, attributes: true});
  window.elapsed = new Promise(done => {
    const timer = setInterval(() => {
      const waiting = document.querySelector(
        "[data-testid=stSkeleton], [data-testid=stPlotlyChart]:not(:has(.main-svg))");
      if (!ran || waiting || state() !== "notRunning" || !(performance.now() - last > 700)) return;
      clearInterval(timer);
      watcher.disconnect();
      done((last - start) / 1000);
    }, 50);
  });
}"""


@contextlib.contextmanager
def serving(arguments: list[str], ready: str, needle: bytes = b"") -> Iterator[str]:
    """Run Python with `arguments`, and yield its address once the path `ready` holds `needle`."""
    port = choose_port(LOOPBACK, 0)
    command = [sys.executable, *arguments, "--host", LOOPBACK, "--port", str(port)]
    env, quiet = os.environ | (_BYTECODE if sys.dont_write_bytecode else {}), subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet) as server:
        try:
            while not _holds(port, ready, needle):
                if server.poll() is not None:
                    raise RuntimeError(f"{command} ended before it answered.")
                time.sleep(0.02)
            yield address(LOOPBACK, port)
        finally:
            server.terminate()


def _holds(port: int, path: str, needle: bytes) -> bool:
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
        except OSError:
            return False
        return reply.status == http.client.OK and needle in reply.read()


def gradwatch(folder: Path) -> contextlib.AbstractContextManager[str]:
    return serving(["-m", "gradwatch", "serve", str(folder)], "/_stcore/health")


def tensorboard(folder: Path, prelude: str = "") -> contextlib.AbstractContextManager[str]:
    """Opened before it has loaded a tag, TensorBoard would show nothing for half a minute."""
    arguments = ["-c", prelude + _TENSORBOARD, "--logdir", str(folder)]
    return serving(arguments, "/data/plugin/scalars/tags", b"global_norm")


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright, launch(playwright) as browser:
        yield browser


def first_chart(browser: Browser, side: str, root: Path) -> Spent:
    """The CPU time is the server's."""
    server, chart = gradwatch(root), ".scatterlayer .js-line"
    if side != "gradwatch":
        server = tensorboard(root, "" if side == _BESIDE else _HIDE_TENSORFLOW)
        chart = "scalar-card line-chart :is(canvas, svg path)"
    with browser.new_context(viewport=WINDOW) as context:
        page = context.new_page()
        time.sleep(_NEW_WINDOW_SECONDS)
        before, clock = os.times(), Clock()
        with server as url:
            page.goto(url, wait_until="commit")
            drawn = "chart => !!document.querySelector(chart)"
            page.wait_for_function(drawn, arg=chart, timeout=120_000, polling=20)
            wall = clock.read().wall
        after = os.times()
    cpu = after.children_user + after.children_system
    return Spent(wall, cpu - before.children_user - before.children_system)


def _against_tensorboard(root: Path, rounds: int, rivals: list[str], which: str) -> Iterator[Row]:
    attempt = write_run(root, 200, 5000)
    for step in range(5000):
        attempt.scalars(step, **{"gradwatch/global_norm": 1 + step % 7})
    with chromium() as browser:
        # Each compiles its bytecode, as pip would have.
        for side in ("gradwatch", rivals[0]):
            first_chart(browser, side, root)
        sides = ["gradwatch", *rivals]
        times = take_turns(sides, lambda side: first_chart(browser, side, root), rounds)
    what = "From the command to the first chart"
    for name, side in {"gradwatch": "gradwatch", f"TensorBoard {which}": rivals[0]}.items():
        wall, cpu = (spread(clock, " s") for clock in zip(*times[side], strict=True))
        yield Row(f"{what}: {name}", wall, cpu=cpu)
    yield slowdown(f"{what}, against TensorBoard {which}", times, "gradwatch", 1, rivals[0])


def start_up(root: Path, rounds: int) -> Iterator[Row]:
    return _against_tensorboard(root, rounds, [PLAIN, AGAIN], "with no TensorFlow")


def start_up_beside_tensorflow(root: Path, rounds: int) -> Iterator[Row]:
    return _against_tensorboard(root, rounds, [_BESIDE], _BESIDE)


def _actions(page: Page) -> dict[str, Callable[[], None]]:
    """In the order of a first visit, so that the server has drawn none of these views before."""
    sidebar = page.get_by_test_id("stSidebar")
    pattern = sidebar.get_by_role("textbox", name="Variables")

    def go_to(title: str) -> Callable[[], None]:
        return sidebar.get_by_role("link", name=title).click

    def filter_by(text: str) -> None:
        pattern.fill(text)
        pattern.press("Enter")

    def move_range() -> None:
        sidebar.get_by_role("slider").first.press("PageUp")

    def choose(label: str, option: str) -> None:
        page.get_by_role("combobox", name=label).click()
        page.evaluate(_STOPWATCH)
        page.get_by_role("option", name=option).click()

    return {
        "to Variables": go_to("Variables"),
        "a filter, on Variables": lambda: filter_by(".*/kernel"),
        "a step range, on Variables": move_range,
        "another tap, on Variables": lambda: choose("Tap", "applied"),
        "to Non-finite": go_to("Non-finite"),
        "to Rules": go_to("Rules"),
        "to Compare": go_to("Compare"),
        "to Overview": go_to("Overview"),
        "a step range, on Overview": move_range,
    }


def _visit(browser: Browser, root: Path) -> dict[str, float]:
    times = {}
    with gradwatch(root) as url, browser.new_context(viewport=WINDOW) as context:
        page = context.new_page()
        page.goto(url)
        page.locator(".gw-verdict").wait_for(timeout=120_000)
        time.sleep(_READING_SECONDS)
        for name, act in _actions(page).items():
            page.evaluate(_STOPWATCH)
            act()
            times[name] = page.evaluate("window.elapsed")
    return times


def interactions(root: Path, rounds: int) -> Iterator[Row]:
    file = write_run(root / "first", 500, 50_000).path
    # For the Compare page, which reads it as a run of its own.
    (root / "second").mkdir()
    (root / "second" / file.name).hardlink_to(file)
    with chromium() as browser:
        visits = [_visit(browser, root) for _ in range(rounds)]
    for name in visits[0]:
        yield at_most(f"500 variables by 50,000 steps: {name}", [v[name] for v in visits], 1, " s")


def _visit_runs(browser: Browser, root: Path) -> dict[str, float]:
    with gradwatch(root) as url, browser.new_context(viewport=WINDOW) as context:
        page = context.new_page()
        page.set_default_timeout(300_000)
        page.goto(url)
        page.locator(".gw-verdict").wait_for()
        time.sleep(_READING_SECONDS)
        started = time.perf_counter()
        page.get_by_test_id("stSidebar").get_by_role("link", name="Runs").click()
        page.locator("[data-testid=stDataFrame] canvas").first.wait_for()
        times = {"to the table, which fills in": time.perf_counter() - started}
        page.get_by_test_id("stProgress").wait_for(state="detached")
        times["until all are checked"] = time.perf_counter() - started
        page.get_by_role("combobox", name="Order").click()
        page.evaluate(_STOPWATCH)
        page.get_by_role("option", name="descending").click()
        return times | {"sorting": page.evaluate("window.elapsed")}


def many_runs(root: Path, rounds: int) -> Iterator[Row]:
    for number in range(300):
        write_run(root / str(number), 20, 1000).scalars(999, mae=number, val_mae=number)
    with chromium() as browser:
        visits = [_visit_runs(browser, root) for _ in range(rounds)]
    for name in visits[0]:
        what, times = f"300 runs of 20 variables by 1,000 steps: {name}", [v[name] for v in visits]
        is_waited_for = name != "until all are checked"
        yield at_most(what, times, 1, " s") if is_waited_for else Row(what, spread(times, " s"))


if __name__ == "__main__":
    usual = {start_up: 7, start_up_beside_tensorflow: 3, interactions: 5, many_runs: 3}
    main(__doc__, usual, quick={start_up: 2})
