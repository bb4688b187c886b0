"""Processors and stats on plain `(gradient, parameter)` pairs, with no optimizer."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gradwatch.backends.torch import support
from gradwatch.backends.torch.names import named_tensors
from gradwatch.backends.torch.stats import tensors
from gradwatch.backends.torch.stats.gradients import Gradients
from gradwatch.chain import processors as p
from gradwatch.chain.running import run_alone


def process(processor: p.GradientProcessor, grads_and_vars: p.GradsAndVars) -> p.GradsAndVars:
    """A parameter does not know its name, so here they are `param0`, `param1` and so on."""
    variables = {f"param{place}": pair[1] for place, pair in enumerate(grads_and_vars)}
    gradients = {name: pair[0] for name, pair in zip(variables, grads_and_vars, strict=True)}
    with torch.no_grad():
        return run_alone(processor, Gradients.measure(variables, gradients))


def compute_mean_abs_norm(pairs: p.GradsAndVars) -> tuple[Tensor, Tensor]:
    device = pairs[0][1].device

    def mean(values: Iterable[Tensor]) -> Tensor:
        wide = tensors.widest(device)
        means = [
            (v.coalesce() if v.is_sparse else v).abs().sum(dtype=wide) / v.numel() for v in values
        ]
        found = torch.stack([mean.to(device) for mean in means]).mean()
        return found if any(w.dtype == torch.float64 for _, w in pairs) else found.float()

    with torch.no_grad():
        return mean(g for g, _ in pairs), mean(weight for _, weight in pairs)


def variable_names(model: object) -> list[str]:
    named = named_tensors(support.checked_model(model))
    return [name for name, parameter in named.items() if parameter.requires_grad]
