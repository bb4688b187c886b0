"""The warnings and lines that are given while attaching and tracing, each only once."""

import sys
from collections.abc import Sequence
from types import FrameType

from gradwatch.backends.tensorflow import internals
from gradwatch.backends.tensorflow.aliases import Model, Optimizer
from gradwatch.backends.tensorflow.layout import Layout
from gradwatch.backends.tensorflow.memory import current_graph
from gradwatch.backends.tensorflow.names import Names, weights_of
from gradwatch.chain import advice
from gradwatch.chain import processors as p
from gradwatch.chain.patterns import select
from gradwatch.chain.plan import make_plan
from gradwatch.chain.problems import warn


class Advice(advice.Advice):
    def on_attach(self, chain: Sequence[p.GradientProcessor], names: Names) -> None:
        """With a built model there is no need to wait for the first step."""
        model = names.model
        if model is None or not getattr(model, "built", True) or not weights_of(model):
            return
        unfixed = Names(model)  # asking `names` itself would fix them
        every, trainable = unfixed.of(weights_of(model)), unfixed.of(model.trainable_variables)
        self.on_patterns(chain, make_plan(chain, every), trainable)

    def on_plan(self, layout: Layout, names: Names, model: Model) -> None:
        chain, plan = layout.chain, layout.plan
        self.on_patterns(chain, plan, layout.columns, lambda pattern: _hint(pattern, names, model))
        self.on_hits(chain, plan)

    def before_step(self, layout: Layout, watched: bool) -> None:
        if watched:
            if self.is_new("scaler", layout) and _called_by_scaler_of(layout.adapter.optimizer):
                warn(
                    "This optimizer is inside a LossScaleOptimizer, so the steps that overflow "
                    "go unrecorded. Watch the outer one: after compile, that is model.optimizer."
                )
            return
        if current_graph() is not None:
            return  # the watcher comes later, with the session, so the first step tells
        for stage in layout.chain:
            if isinstance(stage, p.CheckGradient) and internals.in_xla():
                self._check_under_xla(stage)
            self.on_unwatched(
                stage,
                "Pass gradwatch.GradWatch(logdir) to fit, or put the loop inside gradwatch.watch.",
            )

    def _check_under_xla(self, check: p.CheckGradient) -> None:
        fix = (
            "Pass gradwatch.GradWatch(logdir) to fit, put the loop inside gradwatch.watch, "
            "or set jit_compile=False."
        )
        if check.action == "raise":
            raise RuntimeError(
                f"CheckGradient cannot raise from inside XLA, which drops assertions. {fix}"
            )
        if self.is_new("xla"):
            warn(
                "CheckGradient('skip') will skip non-finite steps, but cannot raise from inside "
                f"XLA if they never end. {fix}"
            )

    def on_obstacle(self, message: str, *, refuse: bool) -> None:
        if refuse:
            raise ValueError(message)
        if self.is_new("obstacle"):
            warn(f"{message} Until then gradwatch records nothing.")


def _hint(pattern: str, names: Names, model: Model) -> str:
    """Why a pattern that is spelled well enough still hits nothing."""
    if select(pattern, list(names.variables)):
        return "Those that it matches are frozen, or belong to another optimizer."
    if names.model is not None:
        return ""
    if model is None or select(pattern, Names(model).of(weights_of(model))):
        return "Names are paths of layers only if the chain is attached with model=model."
    return ""


def _called_by_scaler_of(optimizer: Optimizer) -> bool:
    """An optimizer does not know that a scaler wraps it, so only the stack can tell.

    If Keras renames the scaler's file, this is false, and only a warning is lost.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        if "loss_scale" in frame.f_code.co_filename:
            caller = frame.f_locals.get("self")
            if getattr(caller, "inner_optimizer", None) is optimizer:
                return True
        frame = frame.f_back
    return False
