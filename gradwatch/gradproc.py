"""The processors, in a module named like tensorpack's: `from gradwatch import gradproc`."""

from gradwatch.chain.processors import (
    AverageNormClip,
    CheckGradient,
    FilterGradientVariables,
    FilterNoneGrad,
    GlobalNormClip,
    GradientProcessor,
    MapGradient,
    NormClip,
    PrintGradient,
    ScaleGradient,
    ScaleUpdate,
    SummaryGradient,
    ValueClip,
    WeightDecay,
)

__all__ = [
    "AverageNormClip",
    "CheckGradient",
    "FilterGradientVariables",
    "FilterNoneGrad",
    "GlobalNormClip",
    "GradientProcessor",
    "MapGradient",
    "NormClip",
    "PrintGradient",
    "ScaleGradient",
    "ScaleUpdate",
    "SummaryGradient",
    "ValueClip",
    "WeightDecay",
]
