"""How a bundle asks an x86 processor for each feature that a target may name."""

from __future__ import annotations

from typing import NamedTuple

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000


class Feature(NamedTuple):
    """A ``feature`` of tables.h."""

    leaf: int
    subleaf: int
    word: int
    bit: int
    state: int = 0


CPUID = {
    "sse3": Feature(1, 0, _ECX, 0),
    "ssse3": Feature(1, 0, _ECX, 9),
    "fma": Feature(1, 0, _ECX, 12, _YMM),
    "sse4.1": Feature(1, 0, _ECX, 19),
    "sse4.2": Feature(1, 0, _ECX, 20),
    "popcnt": Feature(1, 0, _ECX, 23),
    "avx": Feature(1, 0, _ECX, 28, _YMM),
    "f16c": Feature(1, 0, _ECX, 29, _YMM),
    "bmi": Feature(7, 0, _EBX, 3),
    "avx2": Feature(7, 0, _EBX, 5, _YMM),
    "bmi2": Feature(7, 0, _EBX, 8),
    "avx512f": Feature(7, 0, _EBX, 16, _ZMM),
    "avx512dq": Feature(7, 0, _EBX, 17, _ZMM),
    "avx512cd": Feature(7, 0, _EBX, 28, _ZMM),
    "avx512bw": Feature(7, 0, _EBX, 30, _ZMM),
    "avx512vl": Feature(7, 0, _EBX, 31, _ZMM),
    "avx512vnni": Feature(7, 0, _ECX, 11, _ZMM),
    "amx-bf16": Feature(7, 0, _EDX, 22, _TILES),
    "amx-tile": Feature(7, 0, _EDX, 24, _TILES),
    "amx-int8": Feature(7, 0, _EDX, 25, _TILES),
    "avxvnni": Feature(7, 1, _EAX, 4, _YMM),
    "avx512bf16": Feature(7, 1, _EAX, 5, _ZMM),
}
