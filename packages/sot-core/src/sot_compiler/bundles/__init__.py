"""Bundles: executables that are linked with their kernels, and stored with their weights."""

from sot_compiler.bundles.contents import Bundle, Tensor, Variant
from sot_compiler.bundles.files import write

__all__ = ["Bundle", "Tensor", "Variant", "write"]
