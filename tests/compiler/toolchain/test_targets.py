import shutil

import pytest

from sot_compiler.toolchain import BuildError, loader, targets
from sot_compiler.toolchain.compiler import find_compiler

pytestmark = pytest.mark.once

on_x86 = pytest.mark.skipif(targets.machine() != "x86_64", reason="needs x86-64")


def test_the_best_level_that_runs_is_the_default(monkeypatch):
    monkeypatch.delenv("SOT_TARGET", raising=False)
    assert find_compiler("").target == targets.supported()[0]


@on_x86
def test_a_level_is_supported_if_the_compilers_own_test_finds_its_features():
    compiler = find_compiler("", targets.named("x86-64"))
    levels = [target for target in targets.TARGETS.values() if target.machine == "x86_64"]
    tests = (
        " && ".join(["1", *(f'__builtin_cpu_supports("{name}")' for name in level.features)])
        for level in levels
    )
    source = f"""__attribute__((visibility("default"))) int count(void) {{
        __builtin_cpu_init();
        return ({") + (".join(tests)});
    }}"""
    assert list(targets.supported()) == levels[-loader.load(compiler.compile(source)).count() :]


@on_x86
def test_the_setting_chooses_the_level_and_cc_overrides_it(monkeypatch):
    monkeypatch.setenv("SOT_TARGET", "x86-64")
    assert find_compiler("").vector_bytes == 16
    assert find_compiler("cc -march=haswell").vector_bytes == 32
    assert find_compiler("", targets.named("x86-64-v4")).vector_bytes == 64


@on_x86
@pytest.mark.parametrize(
    ("name", "fault"), [("avx9", "is not a target"), ("aarch64", "cannot run")]
)
def test_a_wrong_setting_is_told_the_choices(monkeypatch, name, fault):
    monkeypatch.setenv("SOT_TARGET", name)
    with pytest.raises(BuildError, match=f"SOT_TARGET is '{name}'.*{fault}.*x86-64"):
        find_compiler("")


@on_x86
def test_another_architecture_takes_a_cross_compiler(monkeypatch, tmp_path):
    arm, native = targets.named("aarch64"), shutil.which("cc")
    if shutil.which("aarch64-linux-gnu-gcc"):
        assert find_compiler(native, arm).command[0].endswith("aarch64-linux-gnu-gcc")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="needs a cross compiler, such as aarch64-linux-gnu-gcc"):
        find_compiler(native, arm)
