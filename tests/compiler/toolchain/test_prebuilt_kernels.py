"""Kernels that come with the package are not compiled again."""

import pytest

from sot_compiler import prebuild, survey
from sot_compiler.kernels import routines
from sot_compiler.kernels.routines import THREADS, Routine
from sot_compiler.toolchain import builder, compiler, targets
from sot_compiler.toolchain.cache import DiskCache

pytestmark = pytest.mark.once

COPY = Routine("copy/copy", ("float32",))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prebuilt")
    (folder / "of an older source.so").touch()
    files = prebuild.build(folder, [THREADS, COPY], targets.supported()[:1])
    assert sorted(folder.iterdir()) == sorted(files) and len(files) == 2
    return folder


@pytest.fixture
def compiled(folder, monkeypatch):
    """The sources that the compiler has been given."""
    sources, compile_ = [], compiler.Compiler.compile
    monkeypatch.setattr(builder, "PREBUILT", folder)
    monkeypatch.setattr(
        compiler.Compiler, "compile", lambda *given: sources.append(given[1]) or compile_(*given)
    )
    return sources


def load(tmp_path, setting=""):
    maker = builder.Builder(setting, DiskCache(str(tmp_path / "cache")), targets.supported()[0])
    return maker.routine(COPY).result().sot_entry


def test_the_survey_reaches_every_routine_file():
    files = {
        path.relative_to(routines.FOLDER).with_suffix("") for path in routines.FOLDER.rglob("*.c")
    }
    # Dropout's masks are a library that Python calls.
    assert {each.file for each in survey.all_routines()} == {*map(str, files)} - {"masks"}


def test_a_prebuilt_routine_needs_no_compiler(tmp_path, compiled):
    assert load(tmp_path) and not compiled


def test_a_compiler_that_the_user_has_chosen_builds_its_own(tmp_path, compiled):
    assert load(tmp_path, "cc -O1") and len(compiled) == 2


def test_a_file_that_cannot_be_loaded_is_compiled(tmp_path, folder, compiled, monkeypatch):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(b"not for this system")
    monkeypatch.setattr(builder, "PREBUILT", tmp_path)
    assert load(tmp_path) and len(compiled) == 2


def test_an_unknown_scope_is_refused(tmp_path):
    with pytest.raises(ValueError, match="SOT_PREBUILD must be one of none, common, all"):
        prebuild.prebuild(tmp_path, "some")
