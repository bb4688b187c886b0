import copy
import functools
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch as gw
from gradwatch import charts
from gradwatch.charts.scope import Scope
from gradwatch.runs.overview import outline
from gradwatch.runs.run import snapshot
from tests.backends.torch import loops as m


class Subclass(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def in_groups(model):
    first, *rest = (layer.parameters() for layer in model[::2])
    groups = [{"params": rest[1]}, {"params": first, "lr": 0.5}, {"params": rest[0], "lr": 0.002}]
    return torch.optim.AdamW(groups, 0.1)


OPTIMIZERS = {
    "nesterov": lambda model: torch.optim.SGD(
        model.parameters(), 0.002, 0.9, nesterov=True, foreach=True
    ),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.002, fused=True),
    "groups": in_groups,
    "subclass": lambda model: (
        torch.optim.Adam(model.parameters()),
        Subclass(model.parameters(), 0.002),
    )[1],
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_norms_are_true_and_training_is_unchanged(make, tmp_path):
    model, twin, data = m.mlp(), m.mlp(), m.batches(12)
    with gw.watch(tmp_path, optimizer := make(model), model=model) as watcher:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        raw = m.train(model, optimizer, data[:6], watcher)[0]
        scheduler.step()
        raw += m.train(model, optimizer, data[6:], watcher)[0]
    m.train(twin, plain := make(twin), data[:6])
    for group in plain.param_groups:
        group["lr"] *= 0.5
    m.train(twin, plain, data[6:])
    m.assert_same_weights(model, twin)
    m.assert_recorded(tmp_path, raw)
    m.assert_recorded(tmp_path, raw, "applied")
    run = gw.open_run(tmp_path)
    assert run.steps().learning_rate.tolist() == [0.002] * 6 + [0.001] * 6
    assert run.steps().loss[0] == pytest.approx(m.loss_of(m.mlp(), data[0]).item())
    assert run.rules().empty


@pytest.mark.usefixtures("either_device")
def test_details_against_numpy(tmp_path):
    shapes = {"big": (700, 500), "twin": (90, 60), "other": (60, 90), "small": (7,), "scalar": ()}
    rng = np.random.default_rng(0)
    model = nn.ParameterDict({n: nn.Parameter(torch.randn(s)) for n, s in shapes.items()}).to(
        m.DEVICE
    )
    given = {n: np.float32(rng.normal(size=s) * (rng.random(s) > 0.3)) for n, s in shapes.items()}
    before = {name: m.as_numpy(p) for name, p in model.items()}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with gw.watch(tmp_path, optimizer, model=model):
        sum((p * p.new_tensor(given[name])).sum() for name, p in model.items()).backward()
        optimizer.step()
    run = gw.open_run(tmp_path)
    for row in run.stats().itertuples():
        g, w = np.abs(given[row.variable]).astype(float), np.abs(before[row.variable])
        found = row.mean_abs, row.max_abs, row.zero_fraction, row.weight_norm, row.weight_mean_abs
        truth = g.mean(), g.max(), (g == 0).mean(), np.linalg.norm(w.ravel()), w.mean()
        assert found == pytest.approx(truth, rel=1e-6)
        assert row.update_norm == pytest.approx(np.linalg.norm(g.ravel()) / 2, rel=1e-5)
        assert row.nan_count == row.inf_count == 0
    assert len(run.stats()) == len(shapes)


@pytest.mark.usefixtures("either_device")
def test_each_of_many_detail_steps_keeps_its_own_numbers(tmp_path):
    """The drain counts their small tensors together. The large kernel is not contiguous."""
    torch.manual_seed(0)
    parts = nn.Conv2d(8, 48, 3), nn.ReLU(), nn.Conv2d(48, 50, 3), nn.Flatten(), nn.Linear(50, 60)
    model = nn.Sequential(*parts).to(m.DEVICE, memory_format=torch.channels_last)
    optimizer, truth = torch.optim.SGD(model.parameters(), 0.1), []
    with gw.watch(tmp_path, optimizer, model=model, detail_every=1):
        for inputs in torch.randn(25, 2, 8, 5, 5, device=m.DEVICE):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            pairs = [(m.as_numpy(p), np.abs(m.as_numpy(p.grad))) for p in model.parameters()]
            optimizer.step()
            for (w, g), after in zip(pairs, map(m.as_numpy, model.parameters()), strict=True):
                norms = [np.linalg.norm(values.ravel()) for values in (g, w, after - w)]
                truth.append([*norms, g.mean(), g.max(), (g == 0).mean()])
    columns = ["norm", "weight_norm", "update_norm", "mean_abs", "max_abs", "zero_fraction"]
    np.testing.assert_allclose(gw.open_run(tmp_path).stats()[columns], truth, rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float32, 1e25),
        (torch.float32, 1e37),
        (torch.float32, 0.1),
        (torch.float32, 1e-21),
        (torch.float32, 1e-25),
        (torch.float16, 6e4),
        (torch.bfloat16, 2.0**100),
        (torch.float64, 1e200),
        (torch.complex64, 3 + 4j),
    ],
)
@pytest.mark.usefixtures("either_device")
def test_norms_and_means_are_true_at_any_size(dtype, value, tmp_path):
    sizes = {"small": 100, "empty": 0, "large": 300_007}
    zeros = {name: torch.zeros(size, dtype=dtype, device=m.DEVICE) for name, size in sizes.items()}
    weights = list((model := nn.ParameterDict(zeros)).values())
    optimizer = torch.optim.SGD(weights, 0)
    with gw.watch(tmp_path, optimizer, model=model):
        torch.autograd.backward(weights, [torch.full_like(w, value) for w in weights])
        optimizer.step()
    for row in gw.open_run(tmp_path).stats().itertuples():
        size = sizes[row.variable]
        truth = np.array([np.sqrt(size), size > 0, size > 0]) * abs(value)
        assert (row.norm, row.mean_abs, row.max_abs) == pytest.approx(truth, abs=0, rel=1e-6)


@pytest.mark.usefixtures("either_device")
def test_nan_and_inf_are_told_apart_and_counted(tmp_path):
    given = {name: torch.ones(70_000, device=m.DEVICE) for name in ("both", "inf", "neither")}
    given["both"][[5, 9, -1]] = given["both"].new_tensor([torch.nan, -torch.inf, torch.nan])
    given["inf"][40_000] = torch.inf
    model = nn.ParameterDict({name: torch.zeros_like(g) for name, g in given.items()})
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with gw.watch(tmp_path, optimizer, model=model, verbose=False):
        torch.autograd.backward(list(model.values()), list(given.values()))
        optimizer.step()
    found = gw.open_run(tmp_path).stats()[["norm", "nan_count", "inf_count"]].astype(float)
    np.testing.assert_allclose(found, [[np.nan, 2, 1], [np.inf, 0, 1], [70_000**0.5, 0, 0]], 1e-6)


def test_a_large_model_has_its_updates_estimated_and_its_weights_measured(tmp_path, monkeypatch):
    monkeypatch.setattr("gradwatch.backends.torch.stats.details._MOST_COPIED", 1 << 19)
    torch.manual_seed(0)
    parts = nn.Embedding(5000, 61), nn.Linear(61, 4400), nn.Tanh(), nn.Linear(4400, 8)
    model = nn.Sequential(*parts).to(m.DEVICE)
    before = {name: m.as_numpy(p) for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with gw.watch(tmp_path, optimizer, model=model):
        model(torch.randint(5000, (512,), device=m.DEVICE)).square().mean().backward()
        optimizer.step()
    run = gw.open_run(tmp_path)
    assert outline(run).estimated_updates == {"0.weight", "1.weight"}
    assert Scope(run, ("0.weight",), "update_norm").title == "Update norm (estimated)"
    assert "(estimated)" in charts.compare([run], "0.weight", stat="update_norm").layout.title.text
    found = run.stats().set_index("variable")
    for name, p in model.named_parameters():
        truth, is_sampled = np.linalg.norm(m.as_numpy(p) - before[name]), p.numel() > 1 << 18
        row, weight = found.loc[name], before[name]
        assert row.estimated == is_sampled
        assert row.update_norm == pytest.approx(truth, rel=0.08 if is_sampled else 1e-5)
        assert (row.weight_norm, row.weight_mean_abs) == pytest.approx(
            (np.linalg.norm(weight), np.abs(weight).mean()), rel=1e-6
        )


def through_numpy(model, views):
    """The views are older than this backward pass."""
    views += [] if views else [p.grad.numpy() for p in model.parameters()]
    views[2][0, 0] += 5


TRACELESS = {
    "data": lambda model, _: model[2].weight.grad.data.clamp_(-0.01, 0.01),
    "new data": lambda model, _: setattr(g := model[2].weight.grad, "data", g * 2),
    **({"numpy": through_numpy} if m.DEVICE == "cpu" else {}),
}


@pytest.mark.parametrize("change", TRACELESS.values(), ids=TRACELESS)
@pytest.mark.usefixtures("either_device")
def test_a_rare_change_that_leaves_no_version_is_recorded(change, tmp_path):
    model, views, steps = m.mlp(), [], iter(range(6))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)
    between = lambda: next(steps) in (2, 4) and change(model, views)  # noqa: E731
    with gw.watch(tmp_path, optimizer, model=model):
        raw, handed = m.train(model, optimizer, m.batches(6), between=between)
    assert [a != b for a, b in zip(raw, handed, strict=True)] == [0, 0, 1, 0, 1, 0]
    m.assert_recorded(tmp_path, raw)
    m.assert_recorded(tmp_path, handed, "applied")


def by_hand(model):
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    for p in model.parameters() if norm > 20 else ():
        p.grad.data.mul_(20 / norm)


BETWEEN = {
    "clip_grad_norm_(threshold=0.25)": lambda model: nn.utils.clip_grad_norm_(
        model.parameters(), 0.25
    ),
    "clip_grad_norm_(threshold=20.0)": by_hand,
    "clip_grad_value_(threshold=0.5)": lambda model: nn.utils.clip_grad_value_(
        model.parameters(), 0.5
    ),
    "user code()": lambda model: [p.grad.div_(4) for p in model.parameters()],
}


@pytest.mark.parametrize("stage", BETWEEN)
def test_what_the_loop_does_to_gradients_is_a_stage(stage, tmp_path):
    model = m.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with gw.watch(tmp_path, optimizer, model=model) as watcher:
        raw, handed = m.train(
            model, optimizer, m.batches(24), watcher, lambda: BETWEEN[stage](model)
        )
    assert raw != handed
    m.assert_recorded(tmp_path, raw)
    m.assert_recorded(tmp_path, handed, "applied")
    assert [str(s) for s in snapshot(gw.open_run(tmp_path)).source.outline.phases[-1].chain] == [
        stage
    ]


def test_a_clip_that_bites_late_is_one_phase_and_resumes_quietly(tmp_path):
    model, data = m.mlp(), m.batches(6)
    data[4] = data[4][0], data[4][1] * 1000
    optimizer = torch.optim.Adam(model.parameters())
    clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 500)  # noqa: E731
    with gw.watch(tmp_path, optimizer, model=model) as watcher:
        m.train(model, optimizer, data, watcher, clip)
    rules = gw.open_run(tmp_path).rules()
    assert set(zip(rules.processor, rules.steps_changed, rules.phase, strict=True)) == {
        ("clip_grad_norm_", 1, 0)
    }
    saved, model = optimizer.state_dict(), copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters())
    with gw.watch(tmp_path, optimizer, model=model) as watcher:
        optimizer.load_state_dict(saved)
        m.train(model, optimizer, data[:2], watcher, clip)
    steps = gw.open_run(tmp_path).steps()
    assert steps.step.tolist() == list(range(8))
    assert steps.attempt.tolist() == [0] * 6 + [1] * 2


def test_sgd_counts_on_in_a_second_block(tmp_path):
    model = m.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        with gw.watch(tmp_path, optimizer, model=model) as watcher:
            m.train(model, optimizer, m.batches(3), watcher)
    assert gw.open_run(tmp_path).steps().step.tolist() == list(range(6))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("named", [True, False])
def test_accumulation_under_a_loss_scaler(fused, named, tmp_path):
    def run(watch):
        model, data = m.mlp(), m.batches(12)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(m.DEVICE, init_scale=64)
        raw, scales = [], []
        with watch(optimizer, model, scaler):
            for step in range(6):
                for batch in data[2 * step : 2 * step + 2]:
                    with torch.autocast(m.DEVICE, torch.float16):
                        loss = m.loss_of(model, batch) * (1e6 if step in (2, 5) else 0.1)
                    scaler.scale(loss).backward()
                scales.append(scaler.get_scale())
                raw.append(m.norms_now(model, scales[-1]))
                if step % 2:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return model, raw, scales

    model, raw, scales = run(
        lambda o, model, scaler: gw.watch(
            tmp_path, o, model=model, scaler=scaler if named else None
        )
    )
    m.assert_same_weights(model, run(lambda *_: torch.enable_grad())[0])
    found = gw.open_run(tmp_path)
    assert found.steps().outcome.tolist() == ["applied", "applied", "overflow"] * 2
    assert found.steps().loss_scale.tolist() == scales
    totals = [np.linalg.norm(list(step.values())) for step in raw]
    good = [0, 1, 3, 4]
    for column in ("global_norm", "applied_norm"):
        np.testing.assert_allclose(found.steps()[column][good], np.array(totals)[good], rtol=1e-6)
    assert found.rules().empty


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.SGD])
def test_a_closures_first_call_is_the_step(kind, tmp_path):
    def run(watch):
        model, raw = m.mlp(), []
        with watch(optimizer := kind(model.parameters(), 0.01), model):
            for batch in m.batches(3):
                calls = []

                def closure(batch=batch, calls=calls):
                    optimizer.zero_grad()
                    (loss := m.loss_of(model, batch)).backward()
                    calls.append(m.norms_now(model))
                    return loss

                optimizer.step(closure)
                raw.append(calls[0])
        return model, raw

    model, raw = run(lambda optimizer, model: gw.watch(tmp_path, optimizer, model=model))
    m.assert_same_weights(model, run(lambda *_: torch.enable_grad())[0])
    m.assert_recorded(tmp_path, raw)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.body, self.tied = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.unused, self.head = nn.Linear(2, 2), nn.LazyLinear(1)
        self.tied.weight = self.body.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        x = checkpoint(self.body, self.frozen(x), use_reentrant=False).tanh()
        return self.head(checkpoint(self.tied, x, use_reentrant=True))


def test_frozen_tied_lazy_added_and_checkpointed_parameters(tmp_path):
    model = Unusual().to(m.DEVICE)
    optimizer = torch.optim.Adam([p for n, p in model.named_parameters() if n != "tied.bias"])
    with gw.watch(tmp_path, optimizer, model=model) as watcher:
        raw = m.train(model, optimizer, m.batches(2), watcher)[0]
        raw = [{n: norm for n, norm in step.items() if n != "tied.bias"} for step in raw]
        model.frozen.requires_grad_(True)
        optimizer.add_param_group({"params": [model.tied.bias]})
        raw += m.train(model, optimizer, m.batches(2), watcher)[0]
    m.assert_recorded(tmp_path, raw)
    assert "frozen.weight" in raw[-1]


def test_a_gans_other_loss_is_not_a_step(tmp_path):
    maker, critic = nn.Linear(6, 6).to(m.DEVICE), m.mlp()
    both = [torch.optim.SGD(part.parameters(), 1e-3) for part in (maker, critic)]
    scaler, raw = torch.amp.GradScaler(m.DEVICE, init_scale=2), []
    with gw.watch(tmp_path, both[1], model=critic, scaler=scaler):
        for x, y in m.batches(3):
            for optimizer, sign in zip(both, (-1, 1), strict=True):
                optimizer.zero_grad()
                scaler.scale(m.loss_of(critic, (maker(x), sign * y))).backward()
                norms = m.norms_now(critic, 2)
                scaler.step(optimizer)
                scaler.update()
            raw.append(norms)
    m.assert_recorded(tmp_path, raw)


def test_a_compiled_model_and_step_keep_their_names_and_graphs(tmp_path):
    model, graphs = m.mlp(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    optimizer = torch.optim.Adam(compiled.parameters())
    with gw.watch(tmp_path, optimizer, model=compiled, detail_every=2) as watcher:
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        raw = m.train(compiled, optimizer, m.batches(4), watcher)[0]
    plain = [{n.removeprefix("_orig_mod."): norm for n, norm in step.items()} for step in raw]
    m.assert_recorded(tmp_path, plain)
    assert len(graphs) == 1


def test_a_step_that_is_compiled_whole_has_raw_from_before_its_clip(tmp_path):
    model = m.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    @torch.compile(backend="eager")
    def step(batch):
        optimizer.zero_grad()
        m.loss_of(model, batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return norm

    with gw.watch(tmp_path, optimizer):
        norms = [step(batch).item() for batch in m.batches(3)]
    np.testing.assert_allclose(gw.open_run(tmp_path).steps().global_norm, norms, rtol=1e-5)


def test_gradients_set_by_hand_warn_once(tmp_path):
    model = m.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(gw.GradWatchWarning, match="no backward") as caught:  # noqa: PT031, SIM117
        with gw.watch(tmp_path, optimizer, model=model):
            for _ in range(2):
                for p in model.parameters():
                    p.grad = torch.ones_like(p)
                optimizer.step()
    assert len(caught) == 1
    m.assert_recorded(tmp_path, [m.norms_now(model)] * 2)


def test_nothing_of_ours_is_saved_or_left(tmp_path):
    model, saved = m.mlp(), io.BytesIO()
    optimizer = torch.optim.Adam(model.parameters())
    with gw.watch(tmp_path, optimizer, model=model) as watcher:
        m.train(model, optimizer, m.batches(2), watcher)
        torch.save([model, optimizer, optimizer.state_dict()], saved)
        assert b"gradwatch" not in saved.getvalue() + pickle.dumps(copy.deepcopy(optimizer))
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    assert not optimizer._optimizer_step_pre_hooks
    assert not optimizer._optimizer_step_post_hooks


def test_a_failure_to_measure_leaves_training_alone(tmp_path, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("gradwatch.backends.torch.step.journal.WeightDetails", no_memory)
    model = m.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    warns = pytest.warns(gw.GradWatchWarning, match="training goes on")
    with warns, gw.watch(tmp_path, optimizer, model=model) as watcher:
        raw = m.train(model, optimizer, m.batches(3), watcher)[0]
    m.assert_recorded(tmp_path, raw)
