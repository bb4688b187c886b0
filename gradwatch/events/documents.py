"""Decodes manifests and audits, and trusts nothing in them."""

import re
import zlib
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import numpy as np

from gradwatch.events import limits
from gradwatch.events.damage import MalformedError, NewerFormatError
from gradwatch.events.manifest import FORMAT_VERSION, Audit, Manifest

_Document = TypeVar("_Document")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


@dataclass(frozen=True)
class _Versioned:
    """All that can be assumed of a manifest from a later release."""

    format_version: int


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


def decode_audit(data: bytes) -> Audit:
    return _decode(_inflate(data, "an audit"), Audit, "an audit")


def _inflate(data: bytes, subject: str) -> bytes:
    try:
        text = zlib.decompressobj().decompress(data, limits.MAX_DOCUMENT_BYTES + 1)
    except zlib.error as error:
        raise MalformedError(f"{subject} does not inflate: {error}") from None
    if len(text) > limits.MAX_DOCUMENT_BYTES:
        raise MalformedError(f"{subject} is over the limit of {limits.MAX_DOCUMENT_BYTES:,} bytes")
    if _nesting(text) > limits.MAX_DOCUMENT_NESTING:
        raise MalformedError(f"{subject} nests beyond the limit of {limits.MAX_DOCUMENT_NESTING}")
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
    if len(variables) > limits.MAX_VARIABLES:
        return f"has {len(variables):,} variables, and the limit is {limits.MAX_VARIABLES:,}"
    if len(manifest.chain) > limits.MAX_STAGES:
        return f"has {len(manifest.chain):,} stages, and the limit is {limits.MAX_STAGES:,}"
    if manifest.format_version < 1 or manifest.detail_every < 0 or not 0 <= manifest.phase < 2**31:
        return "has an impossible version, phase or detail interval"
    if len({variable.name for variable in variables}) < len(variables):
        return "names a variable twice"
    for variable in variables:
        shape = variable.shape
        if len(shape) > 64 or min(shape, default=0) < 0 or variable.size > limits.MAX_VARIABLE_SIZE:
            return f"gives {variable.name!r} an impossible shape"
    if len({tap.name for tap in taps}) < len(taps):
        return "names a tap twice"
    for tap in taps:
        inside = all(0 <= column < len(variables) for column in tap.columns or ())
        if not inside or not 0 <= tap.position <= len(manifest.chain):
            return f"puts the tap {tap.name!r} outside the chain or the variables"
    return None
