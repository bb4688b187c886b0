"""Where a run goes on: its step, its phase and its attempt."""

import pytest

import gradwatch as gw
from gradwatch.chain.wrappers import OwnClip, UserCode
from tests.recording.fake import Fake, train, watching


class Model:
    pass


def columns(folder, *names):
    return gw.open_run(folder).steps(superseded=True)[list(names)].values.tolist()


def test_the_same_optimizer_goes_on_counting_past_unwatched_steps(tmp_path):
    fake = train(tmp_path, Fake(), 2)
    fake.counter += 3
    train(tmp_path, fake, 2)
    assert columns(tmp_path, "step", "attempt", "phase") == [[s, 0, 0] for s in (0, 1, 5, 6)]


def test_a_new_optimizer_on_the_same_model_is_a_phase(tmp_path):
    model = Model()
    for _ in range(2):
        train(tmp_path, Fake(model=model), 2)
    assert columns(tmp_path, "step", "attempt", "phase") == [[i, 0, i // 2] for i in range(4)]


def test_rolling_back_in_one_process_starts_an_attempt(tmp_path):
    fake = train(tmp_path, Fake(), 24)
    fake.counter = 12
    train(tmp_path, fake, 2)
    assert gw.open_run(tmp_path).steps().attempt.tolist() == [0] * 12 + [1] * 2


def test_a_checkpoint_restored_after_the_start_is_noticed(tmp_path):
    train(tmp_path, Fake(), 7)
    with watching(tmp_path, fake := Fake()) as session:
        fake.counter = 4
        session.step()
    assert gw.open_run(tmp_path).steps().attempt.tolist() == [0] * 4 + [1]


def test_starting_afresh_in_a_used_folder_warns_once(tmp_path):
    train(tmp_path, Fake(), 12)
    with pytest.warns(gw.GradWatchWarning, match="starts at step 0") as caught:
        train(tmp_path, Fake(), 4)
    assert len([w for w in caught if w.category is gw.GradWatchWarning]) == 1
    assert len(gw.open_run(tmp_path).steps(superseded=True)) == 16


@pytest.mark.parametrize("hint", [{"initial_step": 3}, {"epoch": 1}], ids=str)
def test_with_only_weights_restored_a_hint_says_where_to_go_on(tmp_path, hint):
    with watching(tmp_path, Fake()) as session:
        for index in range(5):
            session.step(epoch=index // 3, batch=index % 3)
    train(tmp_path, Fake(), 1, **hint)
    assert gw.open_run(tmp_path).steps().attempt.tolist() == [0, 0, 0, 1]


def test_resuming_with_another_chain_warns(tmp_path):
    train(tmp_path, Fake([gw.NormClip(1)]), 3)
    with pytest.warns(gw.GradWatchWarning, match=r"NormClip\(norm=1.0\) was removed"):
        train(tmp_path, Fake(counter=3), 2)
    assert columns(tmp_path, "step") == [[step] for step in range(5)]


def test_a_better_guess_at_the_users_own_clip_is_no_new_phase(tmp_path):
    fake = Fake([UserCode()])
    with watching(tmp_path, fake) as session:
        session.step()
        session.flush()
        fake.chain = [OwnClip("global_clipnorm", 5.0, "clip_grad_norm_")]
        fake.start(10)
        session.step()
    train(tmp_path, Fake([UserCode()], counter=2), 1)
    run = gw.open_run(tmp_path)
    assert run.steps().phase.tolist() == [0, 0, 0]
    assert list(run.rules().processor.unique()) == ["clip_grad_norm_"]
    assert gw.diagnose(run) == []
