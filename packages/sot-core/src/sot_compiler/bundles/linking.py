"""Builds a bundle's library: each target's steps and routines, and a loader that chooses."""

from __future__ import annotations

import functools
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sot_compiler.bundles.contents import Bundle, Variant
from sot_compiler.bundles.features import CPUID
from sot_compiler.bundles.weights import Placement
from sot_compiler.ir.dtypes import TABLE
from sot_compiler.kernels.routines import THREADS, Routine
from sot_compiler.runtime.executable import executor_source
from sot_compiler.toolchain import processes, targets
from sot_compiler.toolchain.builder import Builder, disk_cache
from sot_compiler.toolchain.compiler import COMPILE_SECONDS
from sot_compiler.toolchain.targets import Target
from sot_compiler.toolchain.units import prelude, source_of

_EXPORTED = """load_format free output_sizes tensor_bytes run run_allocating free_outputs
    set_threads set_max_rounds target error"""
_OBJECT = "-c", "-fcommon"
"""Every file defines the one pointer ``sot_runtime``."""
_PRIVATE = "#undef SOT_EXPORT\n#define SOT_EXPORT static"
"""Each target has steps of the same names."""


def link(bundle: Bundle, header: str, placement: Placement, levels: Sequence[Target]) -> bytes:
    """The contents of model.so, for levels of one architecture, the best first."""
    oldest = [each for each in targets.TARGETS.values() if each.machine == levels[0].machine][-1]
    base, loader = _builder(oldest), _loader(bundle, header, placement, levels)
    jobs = [
        base.object(_within(oldest) + loader, (*_OBJECT, "-D_GNU_SOURCE")),
        base.object(THREADS.source, (*_OBJECT, *THREADS.flags, "-Dsot_entry=sot_threads_entry")),
    ]
    steps = {step.name: step for each in bundle.variants for step in each.executable.steps}
    called = {routine for step in steps.values() for routine in step.routines}
    for level in levels:
        builder = _builder(level)
        parts = [
            _within(level),
            _imports(called, level),
            _PRIVATE,
            prelude(),
            source_of(steps.values()),
        ]
        jobs.append(builder.object("\n".join([*parts, *_codes(bundle, level)]), _OBJECT))
        for routine in sorted(set(_with_needs(called)), key=repr):
            flags = *_OBJECT, *routine.flags, f"-Dsot_entry={_symbol(routine.name, level)}"
            jobs.append(builder.object(_imports(routine.needs, level) + routine.source, flags))
    objects = {f"{number}.o": job.result() for number, job in enumerate(jobs)}
    exports = f"{{ global: {''.join(f'sot_{name}; ' for name in _EXPORTED.split())}local: *; }};"
    # The pool's threads outlive dlclose, and so their code has to.
    flags = "-shared", "-pthread", "-Wl,--version-script=exports,-z,nodelete,-z,noexecstack"
    # Without a name, a program would remember the path with which it was linked.
    naming = "-Wl,-soname,model.so"
    command = [*base.compiler().command, *flags, naming, *objects, "-o", "model.so", "-lm"]
    return processes.run(command, {**objects, "exports": exports}, "model.so", COMPILE_SECONDS)


def _builder(level: Target) -> Builder:
    return _cached_builder(os.environ.get("CC", "").strip(), disk_cache(), level)


_cached_builder = functools.cache(Builder)


def _within(level: Target) -> str:
    """C that fails if ``CC`` takes the compiler beyond the level, which the manifest declares."""
    known = {name for each in targets.TARGETS.values() for name in each.features}
    macros = (name.upper().replace(".", "_") for name in sorted(known - {*level.features}))
    fault = f"CC builds for a newer processor than {level.name}: leave that to targets="
    return "".join(f'#ifdef __{name}__\n#error "{fault}"\n#endif\n' for name in macros)


def c_string(text: str | bytes) -> str:
    """A literal in which nothing is special: no quote, comment, trigraph or line's end."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    plain = (
        chr(b) if b < 128 and (chr(b).isalnum() or chr(b) in " _.,:[]-") else f"\\{b:03o}"
        for b in data
    )
    return f'"{"".join(plain)}"'


def _with_needs(routines: Iterable[Routine]) -> Iterator[Routine]:
    for routine in routines:
        yield routine
        yield from _with_needs(routine.needs)


def _symbol(name: str, level: Target) -> str:
    return f"{name}_for_{level.name.replace('-', '_')}"


def _imports(routines: Iterable[Routine], level: Target) -> str:
    """In place of ``SOT_IMPORT``."""
    lines = ['#include "kernels.h"']
    for name in sorted(routine.name for routine in routines):
        lines += [f"int {_symbol(name, level)}(const void *);"]
        lines += [f"static int (*const {name})(const void *) = {_symbol(name, level)};"]
    return "\n".join([*lines, ""])


def _codes(bundle: Bundle, level: Target) -> Iterator[str]:
    for number, variant in enumerate(bundle.variants):
        functions = _listed(step.name for step in variant.executable.steps)
        fields = _listed(["sot_run_in_parallel", "sot_finish", functions])
        yield f"static const sot_code code{number} = {fields};"
    codes = _listed(f"&code{number}" for number in range(len(bundle.variants)))
    yield f"const sot_code *const {_symbol('codes', level)}[] = {codes};"


def _loader(bundle: Bundle, header: str, placement: Placement, levels: Sequence[Target]) -> str:
    tables, body = (
        Path(__file__).with_name(name).read_text("utf-8") for name in ("tables.h", "model.c")
    )
    inputs = (
        _listed(
            [
                c_string(name),
                c_string(f"[{', '.join(map(str, shape))}]"),
                list(TABLE).index(dtype),
                len(shape),
            ]
        )
        for name, dtype, shape in bundle.inputs
    )
    dtypes = (_listed([c_string(each.name), each.bytes]) for each in TABLE.values())
    variants = (_variant(each, placement) for each in bundle.variants)
    lines = [
        f"#define WEIGHTS_BYTES {placement.size}LL",
        f"static const char weights_header[] = {c_string(placement.header)};",
        f"static const dtype dtypes[] = {_listed(dtypes)};",
        f"static const input inputs[] = {_listed(inputs)};",
        f"static const variant variants[] = {_listed(variants)};",
    ]
    rows = []
    for level in levels:
        test, codes = _symbol("features", level), _symbol("codes", level)
        features = (*(_listed(CPUID[name]) for name in level.features), "{0}")
        lines += [f"static const feature {test}[] = {_listed(features)};"]
        lines += [f"extern const sot_code *const {codes}[];"]
        rows.append(_listed([c_string(level.name), test, codes]))
    lines += [f"static const target targets[] = {_listed(rows)};"]
    return "\n".join(['#include "kernels.h"', executor_source(), header, tables, *lines, body])


def _variant(variant: Variant, placement: Placement) -> str:
    dimensions = [size for shape in variant.shapes for size in shape]
    parameters = [parameter.text for parameter in variant.executable.parameters]
    free = [*dict.fromkeys([*parameters, *(size for size in dimensions if isinstance(size, str))])]
    sizes = (~free.index(size) if isinstance(size, str) else size for size in dimensions)
    operands = (
        ~each if isinstance(each, int) else placement.offsets.get(each or "", 0)
        for each in variant.operands
    )
    least = (variant.least.get(name, 0) for name in free)
    program = array("q", variant.executable.programs["forward"])
    return _listed([_words(program), _words(sizes), len(free), _words(least), _words(operands)])


def _words(numbers: Iterable[int]) -> str:
    # The least 64-bit number has no literal.
    return "(const int64_t[])" + _listed(
        [*(n if n > -(2**63) else "INT64_MIN" for n in numbers), 0]
    )


def _listed(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"
