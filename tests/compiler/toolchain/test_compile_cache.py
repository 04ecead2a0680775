import errno
import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest
from build_harness import SOURCE, Workshop, finish

from sot_compiler.kernels import routines
from sot_compiler.toolchain import cache, targets

pytestmark = pytest.mark.once

BUILD = "print(toolchain.submit(SOURCE).result().answer())"


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


def key(number):
    return f"{number:064x}"


def test_a_later_process_compiles_nothing(shop):
    assert shop.answer() == 42
    assert finish(shop.start(BUILD)) == (0, "42", "")
    assert shop.compilations == 1


def test_one_process_loads_equal_sources_once(shop):
    assert shop.submit().result() is shop.submit().result()


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda entry, other: entry[: len(entry) // 2], id="truncated"),
        pytest.param(lambda entry, other: b"", id="empty"),
        pytest.param(lambda entry, other: entry.replace(b"answer", b"ANSWER"), id="altered"),
        pytest.param(lambda entry, other: other, id="renamed"),
    ],
)
def test_a_damaged_entry_is_built_again(shop, damage):
    shop.answer(SOURCE.replace("42", "7"))
    earlier = set(shop.entries)
    shop.answer()
    (entry,) = set(shop.entries) - earlier
    entry.write_bytes(damage(entry.read_bytes(), earlier.pop().read_bytes()))
    assert (shop.answer(), shop.compilations) == (42, 3)
    assert (shop.answer(), shop.compilations) == (42, 3)


def test_loaded_code_outlives_its_entry(shop):
    library = shop.submit().result()
    for entry in shop.entries:
        entry.write_bytes(b"")
    assert library.answer() == 42


def test_two_processes_may_write_one_entry(shop):
    meet = f"touch '{shop.folder}'/here$$; until [ $(ls '{shop.folder}' | grep -c here) = 2 ]"
    shop.compile_with(f"{meet}; do sleep 0.01; done")
    writers = [shop.start(BUILD) for _ in range(2)]
    assert [finish(writer) for writer in writers] == [(0, "42", "")] * 2
    assert (shop.answer(), shop.compilations) == (42, 2)
    assert sorted(shop.cache.iterdir()) == shop.entries


def test_a_process_killed_while_writing_leaves_nothing_that_is_loaded(shop):
    die_half_way = """
        def replace(partial, entry):
            os.truncate(partial, 100)
            os.kill(os.getpid(), signal.SIGKILL)
        os.replace = replace
        toolchain.submit(SOURCE).result()
    """
    assert finish(shop.start(die_half_way))[0] == -signal.SIGKILL
    partials = list(shop.cache.glob("*.partial"))
    assert partials and not shop.entries
    for partial in partials:
        os.utime(partial, (0, 0))
    assert shop.answer() == 42
    assert not list(shop.cache.glob("*.partial"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_warns_once(shop, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    with pytest.warns(UserWarning, match=f"{os.strerror(code)}.*SOT_CACHE_DIR") as caught:
        assert shop.answer() == 42
    assert len(caught) == 1
    assert not list(shop.cache.iterdir())


def test_a_cache_that_is_a_file_warns(shop):
    shop.cache.write_text("mine")
    with pytest.warns(UserWarning, match="cannot be made"):
        assert shop.answer() == 42
    assert shop.cache.read_text() == "mine"


def mounted(options, *folders):
    """A command prefix that mounts on each folder a file system which only the command sees."""
    script = f'for f in "$1" "$2"; do mount -t tmpfs -o mode=700,{options} none "$f" || exit; done'
    script += '; shift 2; exec "$@"'
    launcher = ["unshare", "-rm", "sh", "-c", script, "sh", folders[0], folders[-1]]
    if sys.platform != "linux" or subprocess.run([*launcher, "true"], check=False).returncode:
        pytest.skip("this user may not mount file systems")
    return launcher


@pytest.mark.parametrize(("options", "message"), [("size=4k", "No space"), ("ro", "Read-only")])
def test_a_full_or_read_only_file_system_costs_only_the_cache(shop, options, message):
    shop.cache.mkdir()
    status, out, errors = finish(shop.start(BUILD, mounted(options, shop.cache)))
    assert (status, out, errors.count(message)) == (0, "42", 1)


def test_code_is_loaded_although_every_folder_is_noexec(shop):
    shop.cache.mkdir()
    launcher = mounted("noexec", shop.cache, shop.temporary)
    assert finish(shop.start(BUILD, launcher)) == (0, "42", "")


def test_a_full_temporary_folder_is_a_build_error(shop):
    status, _, errors = finish(shop.start(BUILD, mounted("size=8k", shop.temporary)))
    assert status == 1
    assert "BuildError: " in errors and "No space" in errors


def test_an_entry_for_another_target_or_command_is_not_used(shop, monkeypatch):
    shop.answer()
    shop.command = f"'{shop.command}' -DANOTHER_FLAG"
    assert (shop.answer(), shop.compilations) == (42, 2)
    monkeypatch.setenv("SOT_TARGET", targets.supported()[-1].name)
    assert (shop.answer(), shop.compilations) == (42, 2 + (len(targets.supported()) > 1))


def test_an_entry_needs_no_compiler(shop):
    shop.answer()
    shop.compile_with(always="exit 1")
    assert shop.answer() == 42


def test_an_entry_of_another_version_is_not_used(shop, monkeypatch):
    shop.answer()
    headers = shutil.copytree(routines.FOLDER, shop.folder / "new headers")
    monkeypatch.setattr(routines, "FOLDER", headers)
    assert (shop.answer(), shop.compilations) == (42, 1)
    with (headers / "vmath.h").open("a") as file:
        file.write("/* Changed. */\n")
    assert (shop.answer(), shop.compilations) == (42, 2)


def test_the_folder_and_its_entries_are_private(shop):
    assert finish(shop.start(f"os.umask(0); {BUILD}"))[1] == "42"
    assert {stat.S_IMODE(path.stat().st_mode) for path in shop.entries} == {0o600}
    assert stat.S_IMODE(shop.cache.stat().st_mode) == 0o700


@pytest.mark.parametrize("mode", [0o770, 0o1777])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(shop, mode):
    shop.answer()
    before = [entry.stat().st_ino for entry in shop.entries]
    shop.cache.chmod(mode)
    with pytest.warns(UserWarning, match="other users can write"):
        assert (shop.answer(), shop.compilations) == (42, 2)
    assert [entry.stat().st_ino for entry in shop.entries] == before


def test_an_entry_that_others_can_write_is_not_read(tmp_path):
    disk = cache.DiskCache(str(tmp_path))
    disk.write(key(1), b"code")
    assert disk.read(key(1)) == b"code"
    (tmp_path / f"{key(1)}.sot").chmod(0o666)
    assert disk.read(key(1)) is None


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT_BYTES", 100_000)
    (tmp_path / "notes.txt").write_text("not ours")
    disk = cache.DiskCache(str(tmp_path))
    for number in range(200):
        disk.write(key(number), bytes(2000))
        os.utime(tmp_path / f"{key(number)}.sot", (number, number))
        assert disk.read(key(0))
        assert sum(entry.stat().st_size for entry in tmp_path.glob("*.sot")) <= 100_000
    assert disk.read(key(199)) and not disk.read(key(1))
    assert (tmp_path / "notes.txt").exists()


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.DiskCache("").write(key(1), b"code")
    assert (tmp_path / "sot" / f"{key(1)}.sot").exists()


@pytest.mark.parametrize("call", ["access", "open", "fstat", "utime", "replace"])
@pytest.mark.parametrize("kind", [TimeoutError, InterruptedError, OSError])
def test_a_handlers_error_is_no_fault_of_the_disk(kind, call, tmp_path, monkeypatch):
    def deadline(*args, **kwargs):
        raise kind("deadline")

    disk = cache.DiskCache(str(tmp_path / "cache"))
    disk.write(key(1), b"entry")
    with monkeypatch.context() as patch, pytest.raises(kind, match="deadline"):
        patch.setattr(os, call, deadline)
        disk.write(key(1), disk.read(key(1)))
    assert disk.read(key(1)) == b"entry" and len([*(tmp_path / "cache").iterdir()]) == 1
