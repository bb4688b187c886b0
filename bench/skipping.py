"""What a few garbage batches cost a small transformer, with each guard: `python -m bench.skipping`.

It learns the bytes of Python's own documentation. The loss is that on a tenth that it never sees.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn

import gradwatch as gw

CONTEXT, WIDTH, BATCH, STEPS, BYTES = 32, 48, 16, 300, 128
GARBAGE_STEPS = (60, 100, 101, 102, 160, 220)

GUARDS: dict[str, Sequence[gw.GradientProcessor]] = {
    "No guard": [],
    "GlobalNormClip(1)": [gw.GlobalNormClip(1)],
    "SkipSpikes()": [gw.SkipSpikes()],
    "Both": [gw.SkipSpikes(), gw.GlobalNormClip(1)],
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 1e-2, fused=True),
    "SGD with momentum": lambda weights: torch.optim.SGD(weights, 0.3, momentum=0.9),
}


class Outcome(NamedTuple):
    loss: float
    skipped: set[int]


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of guessing each next byte."""
        hidden = self.bytes(rows[:, :-1]) + self.places.weight
        logits = self.head(self.block(hidden, self.mask, is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def corpus() -> tuple[Tensor, Tensor]:
    """Rows to train on, and every tenth one to test on."""
    words = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    rows = torch.tensor(list(words.encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, CONTEXT + 1)
    is_test = torch.arange(len(rows)) % 10 == 0
    return rows[~is_test], rows[is_test]


def train(
    optimizer_name: str, guard: str, seed: int, garbage: Sequence[int], data: tuple[Tensor, Tensor]
) -> Outcome:
    """A seed fixes the first weights and the batches, whatever the guard."""
    torch.manual_seed(seed)
    model, (rows, test_rows) = Transformer(), data
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    gw.apply_grad_processors(optimizer, GUARDS[guard], model=model)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1 - step / STEPS)
    )
    skipped = set()
    for step in range(STEPS):
        batch = rows[torch.randint(len(rows), (BATCH,))]
        optimizer.zero_grad()
        # A stretch of a file that was allocated, and never written.
        model(torch.zeros_like(batch) if step in garbage else batch).backward()
        before = model.places.weight.detach().clone()
        optimizer.step()
        schedule.step()
        if torch.equal(before, model.places.weight):
            skipped.add(step)
    with torch.no_grad():
        return Outcome(float(model(test_rows)), skipped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds, data = range(parser.parse_args().seeds), corpus()
    torch.set_num_threads(1)
    shares = data[0].flatten().bincount(minlength=BYTES) + 1.0
    print(
        f"The bytes' frequencies alone give {-(shares / shares.sum()).log()[data[1]].mean():.3f}.\n"
    )
    print("| Optimizer | Data | Guard | Mean loss | By seed | Garbage skipped | Others skipped |")
    print("|---|---|---|---|---|---|---|")
    for optimizer in OPTIMIZERS:
        for garbage, guard in [((), "No guard"), *((GARBAGE_STEPS, guard) for guard in GUARDS)]:
            outcomes = [train(optimizer, guard, seed, garbage, data) for seed in seeds]
            caught = sum(len(outcome.skipped.intersection(garbage)) for outcome in outcomes)
            cells = (
                optimizer,
                "with garbage" if garbage else "clean",
                guard,
                f"{statistics.mean(outcome.loss for outcome in outcomes):.3f}",
                ", ".join(f"{outcome.loss:.3f}" for outcome in outcomes),
                f"{caught} of {len(garbage) * len(seeds)}",
                str(sum(len(outcome.skipped) for outcome in outcomes) - caught),
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
