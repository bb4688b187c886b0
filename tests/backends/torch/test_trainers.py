import lightning
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gradwatch as gw
import gradwatch.lightning
import gradwatch.transformers
from tests.backends.torch import loops as m

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")
QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}


class Module(lightning.LightningModule):
    def __init__(self, fused=False):
        super().__init__()
        self.net, self.fused, self.losses, self.norms = m.mlp(), fused, [], []

    def training_step(self, batch, batch_idx):
        loss = m.loss_of(self.net, batch)
        self.losses.append(loss.item())
        return loss

    def on_before_optimizer_step(self, optimizer):
        scale = self.trainer.precision_plugin.scaler.get_scale() if self.fused else 1
        norm = lightning.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"]
        self.norms.append(norm.item() / scale)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=self.fused)


def fit(module, folder, *callbacks, batches=7, data=None, ckpt_path=None, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    options = {"max_epochs": 2, "devices": 1, "enable_model_summary": False} | quiet | options
    trainer = lightning.Trainer(callbacks=list(callbacks), default_root_dir=folder, **options)
    data = torch.utils.data.DataLoader(data or m.batches(batches), batch_size=None)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer


def test_lightning_with_its_clip_and_accumulation_and_resumed(tmp_path):
    options = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 3}
    module, twin = Module(), Module()
    trainer = fit(module, tmp_path, gradwatch.lightning.GradWatch(tmp_path), **options)
    fit(twin, tmp_path, **options)
    m.assert_same_weights(module, twin)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert b"gradwatch" not in path.read_bytes().lower().replace(tmp_path.name.encode(), b"")
    later, callback = Module(), gradwatch.lightning.GradWatch(tmp_path)
    fit(later, tmp_path, callback, ckpt_path=path, max_epochs=3, **options)

    run = gw.open_run(tmp_path)
    steps = run.steps()
    assert steps.step.tolist() == list(range(9))
    assert steps.epoch.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    np.testing.assert_allclose(steps.global_norm, module.norms + later.norms, rtol=1e-5)
    np.testing.assert_allclose(steps.applied_norm, 0.5, rtol=1e-5)
    sums = np.add.reduceat(np.reshape(module.losses + later.losses, (3, 7)), [0, 3, 6], axis=1)
    np.testing.assert_allclose(steps.loss, sums.ravel() / 3, rtol=1e-5)
    assert set(run.rules().processor) == {"gradient_clip_val"}


@pytest.mark.parametrize("fused", [False, True])
def test_lightning_with_a_loss_scaler(fused, tmp_path):
    scaler = torch.amp.GradScaler(m.DEVICE, init_scale=2.0**15)
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", m.DEVICE, scaler)
    module = Module(fused)
    fit(module, tmp_path, gradwatch.lightning.GradWatch(tmp_path), plugins=[plugin])
    steps, finite = gw.open_run(tmp_path).steps(), np.isfinite(module.norms)
    assert 0 < finite.sum() < 14
    assert steps.outcome.tolist() == np.where(finite, "applied", "overflow").tolist()
    np.testing.assert_allclose(steps.global_norm[finite], np.array(module.norms)[finite], rtol=1e-5)
    np.testing.assert_allclose(steps.loss, module.losses, rtol=1e-6)


class Manual(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.parts, self.automatic_optimization = nn.ModuleList([m.mlp(0), m.mlp(1)]), False
        self.seen = [], []

    def training_step(self, batch):
        for number, optimizer in enumerate(self.optimizers()):
            for _ in range(1 + number):
                optimizer.zero_grad()
                self.manual_backward(loss := m.loss_of(self.parts[number], batch))
                norm = nn.utils.clip_grad_norm_(self.parts[number].parameters(), 2.0)
                self.seen[number].append((loss.item(), norm.item()))
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in self.parts]


def test_lightning_by_hand_with_two_optimizers(tmp_path):
    fit(module := Manual(), tmp_path, gradwatch.lightning.GradWatch(tmp_path), batches=2)
    for number, seen in enumerate(module.seen):
        run = gw.open_run(tmp_path / f"optimizer_{number}")
        np.testing.assert_allclose(run.steps()[["loss", "global_norm"]], seen, rtol=1e-5)
        assert set(run.rules().processor) == {"clip_grad_norm_"}


def test_lightning_stops_at_a_check_and_detaches(tmp_path):
    module = Module()
    module.net[2].bias.register_hook(lambda g: g * torch.nan if len(module.losses) == 3 else g)
    callback = gradwatch.lightning.GradWatch(
        tmp_path, processors=[gw.CheckGradient()], verbose=False
    )
    with pytest.raises(gw.NonFiniteGradientError) as caught:
        fit(module, tmp_path, callback, gradient_clip_val=1.0)
    error = caught.value
    assert (error.step, error.epoch, error.batch, error.variables) == (2, 0, 2, ["net.2.bias"])
    assert all(
        p.isfinite().all() and not p._post_accumulate_grad_hooks for p in module.parameters()
    )


@pytest.mark.parametrize("fused", [False, True])
def test_lightning_skips_a_spike_that_its_clip_would_hide(fused, tmp_path):
    def run(data, *callbacks):
        module = Module()
        module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters(), fused=fused)
        trainer = fit(module, tmp_path, *callbacks, data=data, max_epochs=1, gradient_clip_val=1)
        return module, trainer.optimizers[0]

    data, clean = m.with_spikes(10, 7)
    callback = gradwatch.lightning.GradWatch(tmp_path, processors=[gw.SkipSpikes()])
    m.assert_same_training(run(data, callback), run(clean))
    assert gw.open_run(tmp_path).steps().query("outcome == 'skipped'").batch.tolist() == [7]


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = m.mlp()

    def forward(self, x, labels):
        return {"loss": m.loss_of(self.net, (x, labels))}


class InOrder(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.rows = [pair for x, y in batches for pair in zip(x.cpu(), y.cpu(), strict=True)]

    def __iter__(self):
        return ({"x": x, "labels": y} for x, y in self.rows)


def test_hugging_face_skips_a_spike_that_its_clip_would_hide(tmp_path):
    def run(data, *callbacks):
        arguments = transformers.TrainingArguments(
            tmp_path / "out",
            per_device_train_batch_size=16,
            max_steps=len(data),
            lr_scheduler_type="constant",
            **QUIET,
        )
        trainer = transformers.Trainer(
            Regression(), arguments, train_dataset=InOrder(data), callbacks=list(callbacks)
        )
        trainer.train()
        return trainer.model, trainer.optimizer

    data, clean = m.with_spikes(10, 7)
    callback = gradwatch.transformers.GradWatch(tmp_path, processors=[gw.SkipSpikes()])
    m.assert_same_training(run(data, callback), run(clean))
    assert gw.open_run(tmp_path).steps().query("outcome == 'skipped'").step.tolist() == [7]


def gpt2(folder, *callbacks, **options):
    transformers.set_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 30}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(30, (20, 8))]
    arguments = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "max_grad_norm": 0.5,
        **QUIET,
    }
    return transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(folder / "out", **arguments | options),
        train_dataset=rows,
        callbacks=list(callbacks),
    )


def assert_as_logged(folder, trainer):
    logged = [row for row in trainer.state.log_history if "grad_norm" in row]
    truth = [[row[key] for key in ("loss", "grad_norm", "learning_rate")] for row in logged]
    steps = gw.open_run(folder).steps()
    np.testing.assert_allclose(steps[["loss", "global_norm", "learning_rate"]], truth, rtol=1e-5)
    return steps


def test_hugging_face_as_it_logs_and_resumed(tmp_path):
    folder, saving = tmp_path / "run", {"save_strategy": "steps", "save_steps": 5}
    (trainer := gpt2(tmp_path, gradwatch.transformers.GradWatch(folder), **saving)).train()
    (twin := gpt2(tmp_path)).train()
    m.assert_same_weights(trainer.model, twin.model)
    assert "training_step" not in vars(trainer)
    saved = tmp_path / "out" / "checkpoint-5"
    assert not any(b"GradWatch" in path.read_bytes() for path in saved.iterdir())
    (later := gpt2(tmp_path, gradwatch.transformers.GradWatch(folder))).train(str(saved))

    steps = assert_as_logged(folder, later)
    assert steps.attempt.tolist() == [0] * 5 + [1] * 3
    assert steps.epoch.tolist() == [0] * 4 + [1] * 4
    np.testing.assert_allclose(steps.applied_norm, steps.global_norm.clip(upper=0.5), rtol=1e-5)
    assert set(gw.open_run(folder).rules().processor) == {"max_grad_norm"}


def test_hugging_face_with_no_clip_and_smoothed_labels(tmp_path):
    callback = gradwatch.transformers.GradWatch(tmp_path)
    (trainer := gpt2(tmp_path, callback, max_grad_norm=0, label_smoothing_factor=0.1)).train()
    assert_as_logged(tmp_path, trainer)
    assert gw.open_run(tmp_path).rules().empty


def test_hugging_face_loses_no_step_to_an_exception(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **given):
            if state.global_step == 3:
                raise KeyboardInterrupt

    trainer = gpt2(tmp_path, Interrupt(), gradwatch.transformers.GradWatch(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert gw.open_run(tmp_path).steps().loss.notna().tolist() == [True] * 3
    assert not any(p._post_accumulate_grad_hooks for p in trainer.model.parameters())
