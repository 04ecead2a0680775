"""Runs C that calls kernels as aarch64 code, under qemu-user, on this process's arrays."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from sot_compiler.kernels.routines import THREADS
from sot_compiler.toolchain import targets
from sot_compiler.toolchain.compiler import find_compiler

IS_AVAILABLE = bool(shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64"))
_SYSTEM = "/usr/aarch64-linux-gnu"
_PAGE = 4096

# Its arguments are the file of memory, the offsets, the sizes, the program, and then for each
# import the library, the pointer's name and the library that provides it.
_DRIVER = r"""
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static void *map(const char *path, long *count) {
    int file = open(path, O_RDWR);
    *count = lseek(file, 0, SEEK_END) / 8;
    return mmap(0, *count * 8, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static void *find(const char *path, const char *name) {
    return dlsym(dlopen(path, RTLD_NOW), name);
}

int main(int count, char **words) {
    long length, memory = (long)map(words[1], &length), *sizes = map(words[3], &length);
    long *pointers = map(words[2], &length);
    for (long i = 0; i < length; i++) pointers[i] += memory;
    for (int i = 5; i < count; i += 3)
        *(void **)find(words[i], words[i + 1]) = find(words[i + 2], "sot_entry");
    *(int *)find("./sot_threads.so", "sot_fixed_thread_count") = 2;
    return ((int (*)(long *, long *))find(words[4], "run"))(pointers, sizes);
}
"""


@functools.cache
def _compiler():
    return find_compiler("", targets.named("aarch64"))


@functools.cache
def _compile(source, flags, needs):
    imports = "".join(f"SOT_IMPORT({each.name});\n" for each in needs)
    return _compiler().compile(f'#include "kernels.h"\n{imports}{source}', flags)


def _link(folder, name, source, flags, needs):
    """Writes a library and all that it needs, and returns the driver's arguments for them."""
    (folder / f"{name}.so").write_bytes(_compile(source, flags, tuple(needs)))
    words = [f"./{name}.so", "sot_runtime", f"./{THREADS.name}.so"]
    for each in needs:
        words += [f"./{name}.so", each.name, f"./{each.name}.so"]
        words += _link(folder, each.name, each.source, each.flags, each.needs)
    return words


def _owner(array):
    """The array that owns the memory, as bytes."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array.ravel("K").view("uint8")


def run(source, routines, arrays, sizes):
    """Calls ``int run(void **pointers, const int64_t *sizes)``, and returns its result."""
    places, offsets, end = {}, [], _PAGE
    for array in arrays:
        owner = _owner(array)
        address = owner.ctypes.data
        if address not in places:
            places[address] = owner, end + address % _PAGE
            end += (owner.size // _PAGE + 2) * _PAGE
        offsets.append(places[address][1] + array.ctypes.data - address)
    memory = np.zeros(end, "uint8")
    for owner, start in places.values():
        memory[start : start + owner.size] = owner
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        memory.tofile(folder / "memory")
        np.array(offsets, "int64").tofile(folder / "offsets")
        np.array([*sizes, 0], "int64").tofile(folder / "sizes")
        build = [_compiler().command[0], "-xc", "-", "-o", "driver", "-ldl"]
        subprocess.run(build, input=_DRIVER, text=True, cwd=folder, check=True)
        _link(folder, THREADS.name, THREADS.source, THREADS.flags, ())
        links = _link(folder, "program", source, (), sorted(routines, key=lambda each: each.name))
        driver = ["./driver", "memory", "offsets", "sizes", "./program.so", *links]
        status = subprocess.run(["qemu-aarch64", "-L", _SYSTEM, *driver], cwd=folder).returncode
        memory = np.fromfile(folder / "memory", "uint8")
    for owner, start in places.values():
        if owner.flags.writeable:
            owner[:] = memory[start : start + owner.size]
    return status
