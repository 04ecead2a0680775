"""Takes SOT's graphs away: as Python files, Paddle inference models, ONNX and native bundles."""

from sot_export.errors import ExportError
from sot_export.inference import save_inference_model
from sot_export.native import save_native
from sot_export.onnx_model import save_onnx
from sot_export.python_files import export, export_guard, write_graph
from sot_export.source import FORMAT_VERSION

__all__ = [
    "FORMAT_VERSION",
    "ExportError",
    "export",
    "export_guard",
    "save_inference_model",
    "save_native",
    "save_onnx",
    "write_graph",
]
