"""Statements as a few pure primitives, and their gradients."""
