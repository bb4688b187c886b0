"""Probes and replay leave training as it would have been, and keep the batch that failed."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch as gw
from tests.backends.torch.inspection.answers import (
    ROW,
    STEP,
    Apply,
    Gain,
    assert_born,
    failure,
    loop,
    positive,
    spoilt,
    stack,
    step_of,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:A non-finite step left")


class Log(nn.Module):
    def forward(self, x):
        return torch.log(x)  # the log


class Busy:
    """A step that changes all kinds of state. Its scaler skips the steps that fail."""

    def __init__(self):
        random.seed(0)
        np.random.seed(0)
        spectral = nn.utils.parametrizations.spectral_norm
        torch.manual_seed(0)
        parts = {"wide": spectral(nn.Linear(6, 6)), "norm": nn.BatchNorm1d(6), "drop": nn.Dropout()}
        self.model = stack(**parts)
        self.average = torch.optim.swa_utils.AveragedModel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler = torch.amp.GradScaler("cpu", 1.0)
        self.noise, self.count, self.losses = torch.Generator().manual_seed(0), 0, []

    def step(self, x, y):
        self.count += 1
        x += random.random() + np.random.rand() + torch.rand((), generator=self.noise)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = checkpoint(self.model, x, use_reentrant=False)
            loss = (F.mse_loss(outputs, y, reduction="none") / y.abs()).mean()  # the weighting
        self.losses.append(repr(loss.item()))
        self.scaler.scale(loss).backward()
        if self.count % 2 == 0:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.schedule.step()
            self.average.update_parameters(self.model)
            self.optimizer.zero_grad(set_to_none=False)
        return loss

    def state(self):
        parts = self.model, self.average, self.optimizer
        tensors = [part.state_dict() for part in parts]
        tensors[2] = tensors[2]["state"]
        tensors += [[p.grad for p in self.model.parameters()], torch.get_rng_state()]
        plain = self.schedule.state_dict(), self.scaler.state_dict(), self.count, self.losses
        draws = random.random(), np.random.rand(), self.noise.get_state().tolist()
        return tensors, (plain, draws, [module.training for module in self.model.modules()])


def test_training_is_bit_identical_through_probes_and_a_replay_of_micro_batches(tmp_path):
    def batches():
        found = positive(steps=13)
        found[2 * STEP + 1][1][ROW] = 0
        return found

    plain = Busy()
    for batch in batches():
        plain.step(*batch)
    expected = plain.state()
    busy = Busy()
    options = {"probe_every": 2, "scaler": busy.scaler}
    watcher = loop(tmp_path, busy.model, busy.optimizer, busy.step, batches(), **options)
    tensors, others = busy.state()
    torch.testing.assert_close(tensors, expected[0], rtol=0, atol=0)
    assert others == expected[1]
    origin = assert_born(tmp_path, "loss", None, "div", "the weighting")
    assert "number 2 of those that the step accumulates" in origin.advice
    np.testing.assert_array_equal(watcher.failed_batch[0], batches()[2 * STEP + 1][0])
    assert gw.open_run(tmp_path).activations("head")["step"].tolist() == [0, 2, 5]


def test_ordinary_and_probed_steps_run_once_and_copies_hold_nothing_of_ours(tmp_path, capsys):
    model = stack(rnn=nn.GRUCell(6, 6))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    inner, file = step_of(model, optimizer), io.BytesIO()

    def train_step(x, y):
        print("step")
        pickle.dump([model, copy.deepcopy(model)], file)
        return inner(x, y)

    before = [set(vars(module)) for module in model.modules()]
    loop(tmp_path, model, optimizer, train_step, positive(steps=5), probe_every=2)
    assert capsys.readouterr().out == "step\n" * 5
    assert b"gradwatch" not in file.getvalue()
    assert [set(vars(module)) for module in model.modules()] == before


def test_a_frozen_encoder_keeps_its_fused_kernel(tmp_path):
    def trained(watched):
        torch.manual_seed(0)
        encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = stack(32, encoder=encoder.eval().requires_grad_(False), flat=nn.Flatten())
        optimizer = torch.optim.SGD(model.head.parameters(), 0.01)
        step, batches = step_of(model, optimizer), positive((4, 8), steps=2)
        if watched:
            loop(tmp_path, model, optimizer, step, batches)
        else:
            [step(*batch) for batch in batches]
        return model.head.weight

    assert torch.equal(trained(True), trained(False))
    assert gw.open_run(tmp_path).activations("encoder")["step"].tolist() == [0, 1]


def test_a_compiled_model_is_compiled_once(tmp_path):
    graphs = []
    model = stack(gain=Gain(), log=Log())
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gw.apply_grad_processors(optimizer, [gw.CheckGradient("skip")], model=model)
    batches = [(x.clone(), y.clone()) for x, y in spoilt(-1)]
    loop(tmp_path, model, optimizer, step_of(compiled, optimizer), batches, probe_every=2)
    assert len(graphs) == 1
    assert_born(tmp_path, "forward", "log", "log", "the log")
    logs = gw.open_run(tmp_path).activations("log")
    assert logs["step"].tolist()[:2] == [0, 2]
    assert logs["mean"][0] == pytest.approx(batches[0][0].log().mean().item(), rel=1e-4)


def test_a_step_that_only_gives_the_loss_under_the_loop_s_autocast(tmp_path):
    model = stack(wide=nn.Linear(6, 6))
    nn.init.ones_(model.wide.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gw.watch(tmp_path, optimizer, model=model, save_batch=True) as watcher:
        loss_of = watcher.wrap(lambda batch: F.mse_loss(model(batch["x"]), batch.pop("y")))  # both
        for x, y in spoilt(3e4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of({"x": x, "y": y})
            loss.backward()
            optimizer.step()
            watcher.step(loss=loss)
    assert assert_born(tmp_path, "forward", "wide", "linear", "both", says="float16").overflowed
    x, y = spoilt(3e4)[STEP]
    np.testing.assert_equal(watcher.failed_batch, {"x": x.numpy(), "y": y.numpy()})
    saved = np.load(tmp_path / f"failed-batch-{STEP}.npz")
    np.testing.assert_equal(list(saved.values()), [x.numpy(), y.numpy()])


def test_the_error_of_a_check_has_the_origin(tmp_path):
    model = stack(gain=Gain(), log=Log())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gw.apply_grad_processors(optimizer, [gw.CheckGradient()], model=model)
    with pytest.raises(gw.NonFiniteGradientError, match="log of a negative") as caught:
        train(tmp_path, model, spoilt(-1), optimizer=optimizer)
    assert (caught.value.origin.layer, caught.value.origin.rows) == ("log", [ROW])


def test_a_step_that_draws_its_own_batch_is_not_run_again(tmp_path):
    model, batches = stack(gain=Gain(), log=Log()), iter(spoilt(-1, steps=8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    inner = step_of(model, optimizer)
    loop(tmp_path, model, optimizer, lambda: inner(*next(batches)), [()] * 6)
    assert len(list(batches)) == 2
    origin = failure(tmp_path).origin
    assert (origin.where, "iterator" in origin.cause) == ("unknown", True)


def test_a_failure_that_does_not_repeat_is_unknown(tmp_path):
    factors = io.StringIO("1\n1\n1\nnan\n" + "1\n" * 9)
    train(tmp_path, stack(odd=Apply(lambda x: x * float(factors.readline()))), positive())
    assert_born(tmp_path, "unknown", rows=[], says="came out finite")


def test_plain_tensors_keep_the_gradients_of_the_real_step(tmp_path):
    weight = torch.ones(6, 1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.01)
    step = step_of(lambda x: x.sqrt() @ weight, optimizer)  # the root
    loop(tmp_path, None, optimizer, step, spoilt(-1, steps=STEP + 1))
    assert_born(tmp_path, "forward", None, "sqrt", "the root")
    assert weight.isnan().all()


def test_wrap_takes_a_function_and_goes_outside_compile(tmp_path):
    watcher = gw.watch(tmp_path, torch.optim.SGD(stack().parameters()))
    with pytest.raises(TypeError, match="takes the function of one step"):
        watcher.wrap(torch.ones(()))
    with pytest.raises(RuntimeError, match="the other way round"):
        torch.compile(watcher.wrap(torch.sin), backend="eager")(torch.ones(()))


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()  # the late root


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_failure_that_is_heard_of_late_is_replayed_on_the_weights_it_had(tmp_path):
    def parts():
        model = stack(gain=Gain(), root=Root(), drop=nn.Dropout(0.1))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    model, optimizer = parts()
    watcher = train(tmp_path, model, spoilt(0, steps=9), optimizer=optimizer)
    assert_born(tmp_path, "backward", "root", "sqrt", "the late root")
    np.testing.assert_array_equal(watcher.failed_batch[0], spoilt(0, steps=9)[STEP][0])
    twin, plain = parts()
    for batch in spoilt(0, steps=9):
        step_of(twin, plain)(*batch)
    assert model.head.weight.isnan().all()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), equal_nan=True)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_layer_that_joins_later_is_not_blamed(tmp_path):
    model = stack(gain=Gain(), more=nn.Sequential(), root=Root())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def growing():
        for number, batch in enumerate(spoilt(-1)):
            if number == STEP - 1:
                model.more.append(Gain())
                optimizer.add_param_group({"params": model.more.parameters()})
            yield batch

    train(tmp_path, model, growing(), optimizer=optimizer)
    assert_born(tmp_path, "forward", "root", "sqrt", "the late root")
