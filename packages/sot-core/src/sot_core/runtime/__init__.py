"""Runs translated code: segment after segment, with the breaking operations in between."""
