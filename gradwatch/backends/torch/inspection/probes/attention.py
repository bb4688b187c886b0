"""The largest logit of attention, whether it is spelt out or fused."""

import math
from typing import Any

import torch

from gradwatch.backends.torch.inspection.nests import local

_FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
# Fused attention never holds all its logits, so only so many are computed, for the first rows.
_MOST_LOGITS, _MOST_POSITIONS = 1 << 25, 1024


def largest_logit(name: str, args: Any, kwargs: Any) -> float | None:
    """None if this call of a function of torch's is no attention."""
    if name == "scaled_dot_product_attention":
        return _of_fused(dict(zip(_FUSED_ARGUMENTS, args, strict=False), **kwargs))
    if name != "softmax" or not args:
        return None
    logits, axis = args[0], args[1] if len(args) > 1 else kwargs.get("dim")
    if logits.ndim < 3 or logits.is_nested or not logits.numel():
        return None
    return float(local(logits.detach()).max()) if axis in (-1, logits.ndim - 1) else None


def _of_fused(given: dict[str, Any]) -> float | None:
    if given["query"].is_nested or not (given["query"].numel() and given["key"].numel()):
        return None
    query, key = (local(given[n].detach())[..., :_MOST_POSITIONS, :] for n in ("query", "key"))
    rows = slice(None)
    if query.ndim > 2:
        rows = slice(max(1, _MOST_LOGITS // (query[0, ..., 0].numel() * key.shape[-2])))
    query, key = query[rows].float(), key[rows].float()
    if given.get("enable_gqa"):
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    logits = query @ key.mT * (given.get("scale") or query.shape[-1] ** -0.5)
    mask: Any = given.get("attn_mask")
    if given.get("is_causal"):
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if type(mask) is torch.Tensor and mask.ndim > 1:
        mask = mask[..., :_MOST_POSITIONS, :_MOST_POSITIONS]
        mask = mask[rows] if mask.ndim == logits.ndim else mask
        logits = logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    return float(logits.max())
