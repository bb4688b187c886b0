"""What people install runs outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.app.browser import browser_for_tests

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed to a repository of their own."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call(*git, *command)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_adds_one_top_level_package_with_every_file(wheel, repository):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"gradwatch"}
    for source, target in {"gradwatch": "gradwatch", "app": "gradwatch/_app"}.items():
        for path in (repository / source).rglob("*"):
            assert path.is_dir() or f"{target}/{path.relative_to(repository / source)}" in names


def install(requirement, folder):
    """The package's files, by their paths."""
    options = ["--no-deps", "--no-compile", "--target", folder]
    call(sys.executable, "-m", "pip", "install", *options, requirement)
    files = (path for top in ("gradwatch", "bin") for path in (folder / top).rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in files if path.is_file()}


def test_an_install_from_git_is_the_same_as_one_from_the_wheel(wheel, repository, tmp_path):
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "git")
    assert from_git == install(wheel, tmp_path / "wheel")
    assert Path("gradwatch/_app/streamlit_app.py") in from_git


def test_an_install_serves_the_sample_runs(wheel, tmp_path):
    install(wheel, tmp_path)
    # `-S` leaves out the checkout's editable install, but not the libraries beside it.
    paths = os.pathsep.join([str(tmp_path), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", tmp_path / "bin" / "gradwatch", "serve", "--port", "0"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": paths}, "text": True}
    with (
        browser_for_tests() as browser,
        subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server,
    ):
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            page = browser.new_page()
            page.goto(f"{address}/?run=nan-spread")
            page.get_by_text("gate/gain").first.wait_for(timeout=120_000)
            page.locator(".js-plotly-plot").first.wait_for(timeout=120_000)
            assert "Traceback" not in page.inner_text("body")
        finally:
            server.kill()
