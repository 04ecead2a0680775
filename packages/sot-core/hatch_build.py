"""Compiles the C extensions and the kernels: into the wheel, or in place for an editable install.

``SOT_PREBUILD`` says which kernels: "none", "common" (the default) or "all".
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

CORES = "sot_compiler.toolchain._cores"
# Each module's sources, and its flags.
EXTENSIONS = {
    "sot_core.runtime._hook": ("sot_core/runtime/_hook.c", ["-O2"]),
    "sot_core.runtime._checks": ("sot_core/runtime/_checks.c", ["-O2"]),
    "sot_core.backends.bridge._call": (
        "sot_core/backends/bridge/extension/*.c",
        ["-O2", "-fexceptions"],
    ),
    # The compiler's worker loads it too, and has no sanitizer's runtime.
    CORES: ("sot_compiler/toolchain/_cores.c", ["-O2", "-fno-sanitize=all"]),
}


class ExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform == "win32":
            raise SystemExit(
                "sot-core does not support Windows: install it under WSL, or on Linux."
            )
        self.scratch = tempfile.TemporaryDirectory()
        source_root = Path(self.root, "src")
        for relative, built in build_extensions(source_root, Path(self.scratch.name)).items():
            if version == "editable":
                # Unlinked first, as a running process may have the old file mapped.
                (source_root / relative).unlink(missing_ok=True)
                shutil.copy(built, source_root / relative)
            else:
                build_data["force_include"][str(built)] = relative
            if built.name.startswith("_cores."):  # Building the kernels needs it.
                spec = importlib.util.spec_from_file_location(CORES, built)
                sys.modules[CORES] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[CORES])
        self.add_kernels(source_root, version == "editable", build_data["force_include"])
        build_data.update(pure_python=False, infer_tag=True)

    def add_kernels(self, source_root: Path, is_editable: bool, included: dict[str, str]) -> None:
        sys.path.insert(0, str(source_root))
        from sot_compiler.prebuild import prebuild
        from sot_compiler.toolchain import BuildError, builder

        scope = os.environ.get("SOT_PREBUILD", "").strip() or "common"
        folder = builder.PREBUILT if is_editable else Path(self.scratch.name, "kernels")
        try:
            prebuild(folder, scope)
        except BuildError as error:
            if scope == "all":
                raise
            self.app.display_warning(f"Some kernels will be built at first use: {error}")
        home = builder.PREBUILT.relative_to(source_root).as_posix()
        if not is_editable:
            included.update((str(file), f"{home}/{file.name}") for file in folder.glob("*.so"))

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()


def build_extensions(source_root: Path, scratch: Path) -> dict[str, Path]:
    """The built files, by their paths in the wheel."""
    extensions = [
        Extension(
            name,
            sorted(map(str, source_root.glob(pattern))),
            include_dirs=[str(source_root / "sot_compiler" / "runtime")],
            libraries=["m"],
            extra_compile_args=flags,
            extra_link_args=flags,
            py_limited_api=name == CORES,
        )
        for name, (pattern, flags) in EXTENSIONS.items()
    ]
    command = Distribution({"ext_modules": extensions}).get_command_obj("build_ext")
    command.build_lib, command.build_temp = str(scratch / "lib"), str(scratch / "objects")
    command.ensure_finalized()
    command.run()
    built = map(Path, command.get_outputs())
    return {path.relative_to(command.build_lib).as_posix(): path for path in built}
