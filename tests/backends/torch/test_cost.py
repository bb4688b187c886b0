"""What a step pays, counted: waits for the device, and passes over the gradients."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradwatch as gw
from tests.backends.torch import loops as m

STEPS = 12
_NEED_A_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Counter(TorchDispatchMode):
    """On this thread: how often the host needs a value, and the elements whose norm is taken."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.waits = self.measured = 0
        for name in ("tolist", "numpy", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, self.counting(getattr(torch.Tensor, name)))

    def counting(self, method):
        def counted(*args, **kwargs):
            self.waits += threading.current_thread() is threading.main_thread()
            return method(*args, **kwargs)

        return counted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.waits += bool(_NEED_A_VALUE & set(func.tags))
        if func.overloadpacket is torch.ops.aten._foreach_norm:
            self.measured += sum(tensor.numel() for tensor in args[0])
        return func(*args, **kwargs or {})


def counted(folder, monkeypatch, chain=(), *, fused=True, scaled=True, **options):
    """Waits and passes in a step, after the first few."""
    model, data = m.mlp(), m.batches(3 + STEPS)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=fused)
    scaler = torch.amp.GradScaler(m.DEVICE, enabled=scaled)

    def train_step(batch):
        optimizer.zero_grad()
        scaler.scale(loss := m.loss_of(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    gw.apply_grad_processors(optimizer, chain)
    with gw.watch(folder, optimizer, model=model, scaler=scaler, **options) as watcher:
        step = watcher.wrap(train_step)
        for batch in data[:3]:
            watcher.step(loss=step(batch))
        with monkeypatch.context() as patches, Counter(patches) as counter:
            for batch in data[3:]:
                watcher.step(loss=step(batch))
    assert len(gw.open_run(folder).steps()) == len(data)
    weights = sum(p.numel() for p in model.parameters())
    return counter.waits / STEPS, counter.measured / STEPS / weights


@pytest.mark.parametrize(
    ("chain", "options", "waits"),
    [
        ([], {}, 0),
        ([], {"fused": False, "scaled": False}, 0),
        ([gw.SkipSpikes(), gw.GlobalNormClip(1), gw.SummaryGradient(every=2)], {}, 0),
        ([gw.SkipSpikes()], {"fused": False, "scaled": False}, 1),
        ([gw.CheckGradient()], {"scaled": False}, 2),
    ],
    ids=["fused, scaled", "plain", "chain", "spikes, unfused", "check"],
)
@pytest.mark.usefixtures("as_on_a_gpu")
def test_waits_for_the_device(chain, options, waits, tmp_path, monkeypatch):
    assert counted(tmp_path, monkeypatch, chain, **options)[0] == waits


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.usefixtures("as_on_a_gpu")
def test_with_no_room_for_the_weights_replay_waits_once(replay, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "gradwatch.backends.torch.inspection.replay.shadow.is_affordable", lambda _: False
    )
    assert counted(tmp_path, monkeypatch, replay=replay)[0] == replay


@pytest.mark.skipif(m.DEVICE != "cpu", reason="a GPU measures twice")
def test_gradients_that_nothing_wrote_to_are_measured_once(tmp_path, monkeypatch):
    assert counted(tmp_path, monkeypatch, scaled=False, detail_every=100)[1] == 1
