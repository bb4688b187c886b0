"""Folders that cannot be written, fill up, go away or are shared."""

import errno
import os
import shutil
import tempfile
import types

import pytest

import gradwatch as gw
from gradwatch.events.records.writer import EventWriter
from gradwatch.recording.writing.folders import check_writable, run_folder
from tests.recording.fake import Fake, watching
from tests.synthetic import Attempt, steady


def four_epochs(folder, before_epoch):
    with watching(folder, Fake()) as session:
        for epoch in range(4):
            before_epoch(epoch)
            for _ in range(12):
                session.step()
            session.flush()


def missing(folder):
    return [f for f in gw.diagnose(gw.open_run(folder)) if f.kind == "missing_steps"]


@pytest.mark.parametrize(
    "mishap",
    [
        shutil.rmtree,
        lambda folder: folder.rename(folder.with_name("other")),
        lambda folder: next(folder.iterdir()).unlink(),
    ],
    ids=["deleted", "renamed", "emptied"],
)
def test_a_folder_that_goes_away_warns_once_and_recording_goes_on(tmp_path, mishap):
    folder = tmp_path / "run"
    with pytest.warns(gw.GradWatchWarning, match="deleted or renamed") as caught:
        four_epochs(folder, lambda epoch: epoch == 1 and mishap(folder))
    assert len(caught) == 1
    assert gw.open_run(folder).steps().step.tolist() == list(range(12, 48))
    assert [finding.step for finding in missing(folder)] == [0]


@pytest.mark.parametrize("full", [(0,), (1, 2), (2, 3), (0, 1, 2, 3)], ids=str)
def test_the_steps_that_a_full_disk_cost_are_a_finding(tmp_path, monkeypatch, full):
    epochs, append = [], EventWriter._append

    def unless_full(writer, data):
        if epochs[-1] in full:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(writer, data)

    monkeypatch.setattr(EventWriter, "_append", unless_full)
    with pytest.warns(gw.GradWatchWarning, match="No space left"):
        four_epochs(tmp_path, epochs.append)
    (finding,) = missing(tmp_path)
    assert (finding.step, finding.last_step) == (12 * full[0], 12 * full[-1] + 11)
    assert finding.severity == "warning"
    assert len(list(tmp_path.iterdir())) == 1 + (3 in full)


def test_a_second_process_in_the_folder_is_told(tmp_path):
    other = Attempt(tmp_path).phase(steady(5))
    with pytest.warns(gw.GradWatchWarning) as caught:
        four_epochs(tmp_path, lambda epoch: other.steps(steady(5)))
    assert sum("Another process is recording" in str(w.message) for w in caught) == 1


def test_paths_that_lead_nowhere_are_explained(tmp_path):
    with pytest.raises(ValueError, match="'~nouser' is no user's home folder"):
        run_folder("~nouser/x")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for folder in (tmp_path / "loop", tmp_path / "loop" / "run"):
        with pytest.raises(OSError, match=r"cannot write to .*symbolic links\. Choose another"):
            check_writable(run_folder(folder))


def test_a_folder_that_refuses_is_asked_once_as_on_windows(tmp_path, monkeypatch):
    tries = []

    def refuse(*arguments, **options):
        tries.append(arguments)
        assert len(tries) < 100
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(tempfile, "_os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
    with pytest.raises(PermissionError, match=r"Access is denied\. Choose another"):
        check_writable(tmp_path)
    assert len(tries) == 1
