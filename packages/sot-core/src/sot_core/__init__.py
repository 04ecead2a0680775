"""A JIT for PaddlePaddle: ``model = symbolic_translate(model)``."""

from sot_core.launcher.imports import is_launching as _is_launching

# A program that `python -m sot_core` runs must be the first to import Paddle.
if not _is_launching():
    from sot_compiler.ir.symbols import Expr, Symbol
    from sot_core import events, reasons
    from sot_core.api import refresh, reset, symbolic_translate, wait_until_compiled
    from sot_core.backends import get_backend, register_backend
    from sot_core.backends.bundling import BundledCall, write_bundle
    from sot_core.backends.comparison import agrees
    from sot_core.backends.static.mode import static_program
    from sot_core.backends.static.writer import write_static
    from sot_core.errors import (
        BreakGraphError,
        BundleError,
        FallbackError,
        InnerError,
        StaticModeError,
    )
    from sot_core.events import Stats, listen, stats
    from sot_core.extension import (
        Translation,
        allow_in_graph,
        disable,
        translate_afresh,
        translates,
    )
    from sot_core.inference import PredictorPool, create_predictor
    from sot_core.launcher.paddle_jit import install
    from sot_core.saved.layers import load_model, model_specs
    from sot_core.settings import allow_dynamic_shape_guard, min_graph_size_guard, strict_mode_guard
    from sot_core.sir.graph import Graph, Meta, Statement, Value, leaves, map_leaves

__all__ = [
    "BreakGraphError",
    "BundleError",
    "BundledCall",
    "Expr",
    "FallbackError",
    "Graph",
    "InnerError",
    "Meta",
    "PredictorPool",
    "Statement",
    "StaticModeError",
    "Stats",
    "Symbol",
    "Translation",
    "Value",
    "agrees",
    "allow_dynamic_shape_guard",
    "allow_in_graph",
    "create_predictor",
    "disable",
    "events",
    "get_backend",
    "install",
    "leaves",
    "listen",
    "load_model",
    "map_leaves",
    "min_graph_size_guard",
    "model_specs",
    "reasons",
    "refresh",
    "register_backend",
    "reset",
    "static_program",
    "stats",
    "strict_mode_guard",
    "symbolic_translate",
    "translate_afresh",
    "translates",
    "wait_until_compiled",
    "write_bundle",
    "write_static",
]
