"""The JSON documents in an event file: the manifest, and audits of the weights.

The decoders trust nothing in them. Each limit is far above what real training writes.
"""

import math
import re
import zlib
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import numpy as np

from gradwatch.chain.plan import Stage
from gradwatch.events.damage import MalformedError, NewerFormatError

FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES, MAX_DOCUMENT_NESTING = 64 << 20, 32
MAX_VARIABLES, MAX_VARIABLE_SIZE, MAX_STAGES = 100_000, 1 << 48, 1000

_Document = TypeVar("_Document")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


@dataclass(frozen=True)
class VariableInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str
    sparse: bool = False
    # Whether its `update_norm` is estimated from a sample of the weight.
    estimated_update: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Tap:
    """A named place in the chain. Position 0 is before the first stage, and n is after the nth."""

    name: str
    position: int
    # The columns that it reports; None stands for all.
    columns: tuple[int, ...] | None = None


@dataclass(frozen=True)
class OptimizerInfo:
    name: str
    config: dict[str, bool | int | float | str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """What the blocks that carry its `id` hold.

    A phase has a later manifest too if training reveals more, such as another subset of variables.
    """

    id: int
    phase: int
    # From the input side to the output side. A block has a column for each.
    variables: tuple[VariableInfo, ...]
    taps: tuple[Tap, ...]
    chain: tuple[Stage, ...]
    optimizer: OptimizerInfo
    detail_every: int
    versions: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    # The first step that the attempt took. The file starts later if that could not be written.
    first_step: int | None = None


@dataclass(frozen=True)
class Audit:
    """Which of the model's weights held NaN or Inf just after `step`. Follows an incident."""

    step: int
    trainable: tuple[str, ...] = ()
    non_trainable: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Versioned:
    """All that can be assumed of a manifest from a later release."""

    format_version: int


def encode_document(document: object) -> bytes:
    return zlib.compress(msgspec.json.encode(document))


def decode_manifest(data: bytes) -> Manifest:
    text = _inflate(data, "a manifest")
    version = _decode(text, _Versioned, "a manifest").format_version
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"is in format version {version}, and this gradwatch reads up to {FORMAT_VERSION}. "
            "Upgrade it: pip install --upgrade gradwatch"
        )
    manifest = _decode(text, Manifest, "a manifest")
    if fault := _fault(manifest):
        raise MalformedError(f"a manifest {fault}")
    return manifest


def decode_document(data: bytes, kind: type[_Document]) -> _Document:
    """Any but a manifest."""
    subject = f"{'an' if kind is Audit else 'a'} {kind.__name__.lower()}"
    return _decode(_inflate(data, subject), kind, subject)


def _inflate(data: bytes, subject: str) -> bytes:
    try:
        text = zlib.decompressobj().decompress(data, MAX_DOCUMENT_BYTES + 1)
    except zlib.error as error:
        raise MalformedError(f"{subject} does not inflate: {error}") from None
    if len(text) > MAX_DOCUMENT_BYTES:
        raise MalformedError(f"{subject} is over the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    if _nesting(text) > MAX_DOCUMENT_NESTING:
        raise MalformedError(f"{subject} nests beyond the limit of {MAX_DOCUMENT_NESTING}")
    return text


def _nesting(text: bytes) -> int:
    others = bytes(set(range(256)) - set(b"[]{}"))
    brackets = np.frombuffer(_STRING.sub(b"", text).translate(None, others), np.uint8)
    moves = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1))
    # A depth that wraps around has passed the limit on its way.
    return int(moves.cumsum(dtype=np.int8).max(initial=0))


def _decode(text: bytes, kind: type[_Document], subject: str) -> _Document:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise MalformedError(f"{subject} is not valid: {error}") from None


def _fault(manifest: Manifest) -> str | None:
    """What types alone cannot rule out."""
    variables, taps = manifest.variables, manifest.taps
    if len(variables) > MAX_VARIABLES:
        return f"has {len(variables):,} variables, and the limit is {MAX_VARIABLES:,}"
    if len(manifest.chain) > MAX_STAGES:
        return f"has {len(manifest.chain):,} stages, and the limit is {MAX_STAGES:,}"
    if manifest.format_version < 1 or manifest.detail_every < 0 or not 0 <= manifest.phase < 2**31:
        return "has an impossible version, phase or detail interval"
    if len({variable.name for variable in variables}) < len(variables):
        return "names a variable twice"
    for variable in variables:
        shape = variable.shape
        if len(shape) > 64 or min(shape, default=0) < 0 or variable.size > MAX_VARIABLE_SIZE:
            return f"gives {variable.name!r} an impossible shape"
    if len({tap.name for tap in taps}) < len(taps):
        return "names a tap twice"
    for tap in taps:
        inside = all(0 <= column < len(variables) for column in tap.columns or ())
        if not inside or not 0 <= tap.position <= len(manifest.chain):
            return f"puts the tap {tap.name!r} outside the chain or the variables"
    return None
