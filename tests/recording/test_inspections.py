"""When the host asks for probes and replays, and what it keeps of them."""

import math

import pytest

import gradwatch as gw
from gradwatch.events.inspections import Cut, LayerOutput, Origin, Probe
from gradwatch.recording.inspections import Replayed
from tests.recording.fake import Fake, train, watching

NAN = math.nan, 1.0


class Inspector:
    def __init__(self):
        self.replays = 0

    def probe(self, step):
        return Probe(step, layers=(LayerOutput("a", "Dense", "relu", True, rms=float(step)),))

    def replay(self):
        self.replays += 1
        return Replayed(Origin("inputs", rows=[self.replays], cause="NaN"), batch=self.replays)

    arm = lambda self, armed: None  # noqa: E731
    cuts = lambda self: []  # noqa: E731


def inspected(folder, steps, failing=(), inspector=None, fake=None, **options):
    with watching(folder, fake or Fake(), **options) as session:
        session.inspect_with(inspector or Inspector())
        for step in range(steps):
            session.step(*NAN * (step in failing))
            session.flush()
    return session


def test_the_first_step_every_nth_and_the_last_are_probed(tmp_path):
    inspected(tmp_path, 24, probe_every=10)
    table = gw.open_run(tmp_path).activations()
    assert table["step"].tolist() == table["rms"].tolist() == [0, 10, 20, 23]


def test_a_restart_supersedes_the_probes_that_it_repeats(tmp_path):
    inspected(tmp_path, 24, probe_every=10)
    inspected(tmp_path, 9, fake=Fake(counter=15), probe_every=10)
    run = gw.open_run(tmp_path)
    assert run.activations()["step"].tolist() == [0, 10, 15, 20, 23]
    table = run.activations(superseded=True, steps=range(20, 21))
    assert table[["attempt", "superseded"]].to_numpy().tolist() == [[0, True], [1, False]]


def test_three_incidents_are_replayed_and_the_first_batch_is_kept(tmp_path, capsys):
    inspector = Inspector()
    session = inspected(tmp_path, 40, {3, 4, 5, 10, 20, 30}, inspector)
    assert (inspector.replays, session.failed_batch) == (3, 1)
    assert gw.diagnose(gw.open_run(tmp_path))[0].origin.rows == [1]
    assert capsys.readouterr().out.count("Step ") == 1


def test_a_replay_that_raises_warns_and_leaves_the_origin_unknown(tmp_path):
    inspector = Inspector()
    inspector.replay = lambda: 1 / 0
    with pytest.warns(gw.GradWatchWarning, match="could not replay"):
        inspected(tmp_path, 8, {3}, inspector)
    run = gw.open_run(tmp_path)
    assert (len(run.steps()), gw.diagnose(run)[0].origin.where) == (8, "unknown")


def test_numbered_folders_go_by_the_optimizer(tmp_path):
    first = train(tmp_path, Fake(), 3, numbered=True)
    train(tmp_path, Fake(), 4, numbered=True)
    train(tmp_path, first, 2, numbered=True)
    train(tmp_path, Fake(counter=4), 3, numbered=True)
    assert {run.name: len(run.steps()) for run in gw.find_runs(tmp_path)} == {"0": 5, "1": 7}


def test_fresh_fits_in_one_folder_get_a_hint_at_numbering(tmp_path):
    train(tmp_path, Fake(), 3)
    with pytest.warns(gw.GradWatchWarning, match="numbered=True"):
        train(tmp_path, Fake(), 3)


def test_a_phase_follows_an_attempt_that_began_with_a_document(tmp_path):
    model, inspector = Inspector(), Inspector()
    inspector.cuts = lambda: [(None, Cut(("a/bias",), Origin("backward")))]
    with watching(tmp_path, Fake(model=model)) as session:
        session.inspect_with(inspector)
        session.after_steps(1)  # a micro-batch
        session.flush()
        session.step()
    train(tmp_path, Fake(model=model), 1)
    assert gw.open_run(tmp_path).steps()[["step", "phase"]].values.tolist() == [[0, 0], [1, 1]]
