"""The warnings and lines that attaching and running a chain give, each only once."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from gradwatch.chain import processors as p
from gradwatch.chain.equality import same_chain
from gradwatch.chain.plan import Rule, Stage, complaint, make_plan
from gradwatch.chain.problems import listing, tell, warn
from gradwatch.chain.wrappers import label

Chain = tuple[p.GradientProcessor, ...]


def check_taps(attachments: Sequence[Chain], chain: Chain) -> None:
    """Raise if `chain` names a tap as another of the `attachments` does."""
    others = [stage for old in attachments if not same_chain(old, chain) for stage in old]
    make_plan([*chain, *others], [])


def add_wrapper(attachments: list[Chain], stage: p.GradientProcessor) -> None:
    """Put a wrapper such as `AccumGradOptimizer` around the others, even around its equal."""
    if attachments and same_chain(attachments[0], (stage,)):
        warn(
            f"An equal {label(stage)} is already attached to this optimizer, "
            "and the two now nest. If a cell ran twice, call gradwatch.detach(optimizer) first."
        )
    attachments.insert(0, (stage,))


def add_chain(attachments: list[Chain], chain: Chain) -> bool:
    """Put `chain` before the others, or in the place of its equal. Returns whether it is new."""
    check_taps(attachments, chain)
    twin = next((i for i, old in enumerate(attachments) if same_chain(old, chain)), None)
    if twin is None:
        attachments.insert(0, chain)
        return bool(chain)
    attachments[twin] = chain
    if chain:
        warn(
            "An equal chain is already attached to this optimizer. This one takes its place, so "
            "it runs only once. To start afresh, call gradwatch.detach(optimizer)."
        )
    return False


class Advice:
    def __init__(self) -> None:
        self._said: dict[object, object] = {}

    def is_new(self, *topic: object, about: object = None) -> bool:
        """`about` counts by its identity, since a user's processor may be unhashable."""
        new = (id(about), *topic) not in self._said
        self._said[id(about), *topic] = about
        return new

    def on_patterns(
        self,
        chain: Sequence[p.GradientProcessor],
        plan: Sequence[Stage],
        names: Sequence[str],
        hint: Callable[[str], str] = lambda pattern: "",
    ) -> None:
        """Warn of patterns that have no effect. `hint` may know why one matches nothing."""
        for processor, stage in zip(chain, plan, strict=True):
            for rule in stage.rules:
                message = complaint(stage, rule, names, "" if rule.matched else hint(rule.pattern))
                if message and self.is_new(rule.pattern, about=processor):
                    warn(message)
        for message in hidden_spikes(plan):
            if self.is_new(message):
                warn(message)

    def on_hits(self, chain: Sequence[p.GradientProcessor], plan: Sequence[Stage]) -> None:
        """Say what the verbose processors multiply and drop."""
        for processor, stage in zip(chain, plan, strict=True):
            for rule in stage.rules:
                if getattr(processor, "verbose", False) and self.is_new(rule, about=processor):
                    _describe(stage, rule)

    def on_dropped(
        self, chain: Sequence[p.GradientProcessor], dropped: Mapping[int, Collection[str]]
    ) -> None:
        """`FilterNoneGrad` learns what it drops only as it runs."""
        for index, names in dropped.items():
            stage = chain[index]
            is_verbose = isinstance(stage, p.FilterNoneGrad) and stage.verbose
            if is_verbose and self.is_new(frozenset(names), about=stage):
                tell(f"gradwatch: FilterNoneGrad drops {listing(sorted(names))}: no gradient.")

    def on_unwatched(self, stage: p.GradientProcessor, fix: str) -> None:
        if isinstance(stage, p.SummaryGradient | p.PrintGradient) and self.is_new("idle"):
            warn(f"{type(stage).__name__} has no effect, because nothing is recording. {fix}")


def hidden_spikes(plan: Sequence[Stage]) -> Iterator[str]:
    """A message for each `SkipSpikes` that gets only gradients which a clip has bounded."""
    for index, stage in enumerate(plan):
        if stage.kind == "SkipSpikes" and stage.hits:
            clips = [clip for clip in plan[:index] if clip.limit is not None]
            if set(stage.hits) <= {name for clip in clips for name in clip.hits}:
                yield (
                    f"SkipSpikes comes after {clips[0].processor}, which hides spikes from it. "
                    "Put SkipSpikes before any clip."
                )


def _describe(stage: Stage, rule: Rule) -> None:
    subject = f"gradwatch: {stage.processor} {rule.pattern!r}"
    if rule.dropped:
        tell(f"{subject} drops {listing(rule.dropped)}.")
    elif rule.hits and rule.factor is not None:
        tell(f"{subject} multiplies {listing(rule.hits)} by {rule.factor:g}.")
