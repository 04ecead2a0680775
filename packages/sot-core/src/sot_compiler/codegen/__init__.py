"""Writes loops as C."""
