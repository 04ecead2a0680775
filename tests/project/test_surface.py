"""What is public, who may import whom, and that the manual keeps up with both."""

import ast
import dataclasses
import enum
import importlib
import inspect
import os
import re
from pathlib import Path

import paddle
import pytest

import sot_core
from sot_compiler import builds, compiler, ir
from sot_compiler.schedule import printer
from sot_core import settings
from sot_core.tracer import budgets

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("public_api.txt")
MODULES = "sot_guards sot_core sot_core.events sot_core.reasons sot_export sot_psdb"
LAYERS = """settings options reasons errors signals collector events plugins bytecode sir
    ops backends saved inference tracer runtime api extension launcher __init__ __main__"""
COMPILER_LAYERS = """ir options views kernels passes schedule codegen runtime toolchain compiler
    rounding worker builds arrays audit profiling bundles survey prebuild __init__"""
# The frame hook imports nothing.
ANYONE_MAY_USE = ("sot_core.runtime._hook",)
NEEDS = {
    "sot_guards": set(),
    "sot_compiler": set(),
    "sot_core": {"sot_compiler", "sot_guards"},
    "sot_export": {"sot_core"},
    "sot_psdb": {"sot_core"},
}


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def described(name, thing):
    if inspect.isfunction(thing):
        yield f"{name}{parameters(thing)}"
        return
    yield name
    if inspect.isclass(thing) and not issubclass(thing, enum.Enum):
        fields = (
            [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        members = {**dict.fromkeys(fields), **vars(thing)}
        for key, member in sorted(members.items()):
            if not key.startswith("_") or key == "__init__":
                yield from described(
                    f"{name}.{key}", member if inspect.isfunction(member) else None
                )


def test_public_names_and_signatures_are_as_pinned():
    """After a deliberate change, run with REPIN=1 and review the difference."""
    found = [
        line
        for module in map(importlib.import_module, MODULES.split())
        for name in sorted(module.__all__)
        for line in described(f"{module.__name__}.{name}", getattr(module, name))
    ]
    if os.environ.get("REPIN"):
        PINNED.write_text("\n".join(found) + "\n")
    assert found == PINNED.read_text().splitlines()


def imports(package):
    """Each file's path in the package, with each dotted name that it imports when it runs."""
    [folder] = ROOT.glob(f"packages/*/src/{package}")
    for file in folder.rglob("*.py"):
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
                node.body.clear()
        for node in ast.walk(tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file.relative_to(folder), prefix + each.name) for each in node.names)


@pytest.mark.parametrize("package", NEEDS)
def test_packages_import_only_the_public_names_of_what_they_need(package):
    for file, name in imports(package):
        owner, _, rest = name.partition(".")
        assert not name.startswith("paddle.jit.sot"), file
        assert owner != "paddle" or package not in ("sot_compiler", "sot_guards"), file
        if owner in NEEDS and owner != package:
            assert owner in NEEDS[package], (file, name)
            if owner == "sot_compiler":  # It is part of sot-core.
                continue
            public = importlib.import_module(owner).__all__
            assert not rest or rest.partition(".")[0] in public, (file, name)


@pytest.mark.parametrize("package", ["sot_core", "sot_compiler"])
def test_layers_import_only_upward(package):
    order = (LAYERS if package == "sot_core" else COMPILER_LAYERS).split()
    wrong = [
        (str(file), name)
        for file, name in imports(package)
        if name.startswith(f"{package}.") and not name.startswith(ANYONE_MAY_USE)
        if order.index(name.split(".")[1]) > order.index(Path(file.parts[0]).stem)
    ]
    assert wrong == []


def test_the_architecture_page_has_the_real_printouts(fresh_translator, monkeypatch, tmp_path):
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))
    page, heard, namespace = (ROOT / "docs" / "architecture.md").read_text(), [], {}
    optimize = compiler.optimize
    monkeypatch.setattr(compiler, "optimize", lambda f, *a: heard.append(f) or optimize(f, *a))
    exec(compile(re.search(r"```python\n(.*?)```", page, re.S)[1], "energy.py", "exec"), namespace)
    with sot_core.listen(heard.append):
        energy = sot_core.symbolic_translate(namespace["energy"], wait=True)
        energy(paddle.rand([8, 16]), paddle.rand([16, 32]))
    *_, function, compiled = heard
    assert str(compiled.graph) in page and ir.show(function) in page
    assert all(name in page for name in re.findall(r"STEP\(\w+\)", compiled.source))


def test_the_architecture_page_has_a_real_schedule(fresh_translator, monkeypatch, tmp_path):
    if not hasattr(getattr(paddle.jit, "marker", None), "capture_control_flow"):
        pytest.skip("this Paddle has no such marker")
    monkeypatch.setenv("SOT_CACHE_DIR", str(tmp_path))
    page, requests, namespace = (ROOT / "docs" / "architecture.md").read_text(), [], {}
    compile_function = builds.compile_function
    monkeypatch.setattr(
        builds, "compile_function", lambda each: requests.append(each) or compile_function(each)
    )
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[1], {"paddle": paddle}, namespace)
    square_away = sot_core.symbolic_translate(namespace["square_away"], wait=True)
    square_away(paddle.ones([64]), paddle.ones([]))
    assert ir.show(requests[-1].function) in page
    assert printer.show(compiler.compile_with_procedure(requests[-1])[1]) in page


def test_the_reference_has_every_name_and_setting():
    page = (ROOT / "docs" / "reference.md").read_text()
    variables = [
        each.variable for each in vars(settings).values() if type(each) is settings.Setting
    ]
    names = [*sot_core.__all__, *vars(sot_core.stats()), *variables]
    assert [name for name in names if not re.search(rf"`(sot_core\.)?{name}[`(]", page)] == []


def test_the_page_on_breaks_has_every_budget():
    page = (ROOT / "docs" / "breaks.md").read_text()
    limits = [limit for name, limit in vars(budgets).items() if name.isupper() and limit]
    assert [limit for limit in limits if not re.search(rf" {limit:,}\b(?!,\d)", page)] == []


@pytest.mark.parametrize(
    "page", ["README.md", "docs/guards.md", "docs/reference.md", "docs/deployment.md"]
)
def test_examples_run(page, fresh_translator, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    for example in examples:
        exec(example, namespace)
    assert sot_core.stats().ops


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]
    links = [(p, to) for p in pages for to in re.findall(r"\]\((?!https?:)([^)#]+)", p.read_text())]
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []
