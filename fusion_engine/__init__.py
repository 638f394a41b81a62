"""Segment medical and microscopy images from a few labelled examples."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusion_engine.api.estimator import KernelBoost
    from fusion_engine.api.estimator_classifier import PixelClassifier
    from fusion_engine.api.evaluation import evaluate, measure
    from fusion_engine.api.fuse import fuse
    from fusion_engine.api.library import Library
    from fusion_engine.api.register import Registration, register
    from fusion_engine.api.result import Result
    from fusion_engine.api.segment import segment
    from fusion_engine.dropin.antspy import joint_label_fusion, patch_ants
    from fusion_engine.runtime.errors import FusionEngineError, InputError, OutputError, UsageError

__all__ = [
    "FusionEngineError",
    "InputError",
    "KernelBoost",
    "Library",
    "OutputError",
    "PixelClassifier",
    "Registration",
    "Result",
    "UsageError",
    "evaluate",
    "fuse",
    "joint_label_fusion",
    "measure",
    "patch_ants",
    "register",
    "segment",
]

# Each name's module is imported on first use, so that importing the package loads neither NumPy nor Numba.
_MODULES_BY_NAME = {
    "KernelBoost": "api.estimator",
    "PixelClassifier": "api.estimator_classifier",
    "Registration": "api.register",
    **dict.fromkeys(["evaluate", "measure"], "api.evaluation"),
    **dict.fromkeys(["joint_label_fusion", "patch_ants"], "dropin.antspy"),
    **{name: f"api.{name.lower()}" for name in ("Library", "Result", "fuse", "register", "segment")},
    **{name: "runtime.errors" for name in __all__ if name.endswith("Error")},
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("atlas-fusion-engine")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
