"""Compiles a function or module again, with the step of a loop as a function of its own.

    for batch in loader:             for batch in loader:
        x, y = prepare(batch)            x, y = prepare(batch)
        loss = model(x, y)               def step(): nonlocal loss; loss = model(x, y); ...
        loss.backward()                  if not STEP.run(step):
        log(loss)                            loss = model(x, y); loss.backward()
                                         log(loss)

So CPython goes on running all that is around the step, and the step too if that is quicker.
"""

from __future__ import annotations

import ast
import copy
import inspect
import linecache
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from sot_core.bytecode.liveness import live_slots
from sot_core.tracer.frames import program_of

Lines = range
"""Those of some statements that follow one another in one block."""

_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_TIED_TO_FRAME = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal)
_FRAME_READERS = {"super", "locals", "vars", "dir", "eval", "exec", "breakpoint", "set_trace"}
_OUTLINED = "<step>"

_IN_PLACE_OF_STEP = """
STEP.run
try:
    if STEP.run(FUNCTION):
        pass
except BaseException:
    STEP.tidy_traceback()
    raise
"""
_EXITS = {
    ast.Break: "if STEP.has_left_by('Break'): break",
    ast.Continue: "if STEP.has_left_by('Continue'): continue",
    ast.Return: "if STEP.has_left_by('Return'): return STEP.take_result()",
}


class Source:
    """The statements of a function or module. Raises ``LookupError`` if they cannot be had."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.code, self._is_module = code, not code.co_flags & inspect.CO_OPTIMIZED
        self._text = "".join(linecache.getlines(code.co_filename, namespace))
        try:
            tree, self._body = self._parse()
            is_current = code in _codes_in(self._compile(tree))
        except (SyntaxError, ValueError, RecursionError):
            is_current = False
        if not is_current:
            raise LookupError(f"{code.co_filename} is not the source of {code.co_name}")

    def blocks(self) -> Iterator[list[ast.stmt]]:
        yield self._body
        for node in (node for each in self._body for node in ast.walk(each)):
            if isinstance(node, ast.stmt):
                yield from (getattr(node, field, []) for field in ("body", "orelse"))

    def loops_around(self, line: int) -> list[ast.stmt]:
        """The outermost comes first."""
        path = [block[place] for block, place in _path_to(self._body, line)]
        return [each for each in path if isinstance(each, _LOOPS) and line >= each.body[0].lineno]

    def statements(self, loop: Any, first: int, last: int) -> tuple[list[ast.stmt], int, int]:
        """The innermost block of the loop that has both lines, and their places in it."""
        found = loop.body, 0, len(loop.body) - 1
        for (block, start), (other, end) in zip(*(_path_to(loop.body, n) for n in (first, last))):
            if block is other:
                found = block, start, end
        return found

    def can_outline(self, statements: Sequence[ast.stmt]) -> bool:
        first = statements[0]
        starts_its_line = not self._text.split("\n")[first.lineno - 1][: first.col_offset].strip()
        for node in (node for each in statements for node in ast.walk(each)):
            name = getattr(node, "id", "")
            is_mangled = name.startswith("__") and not name.endswith("__")
            is_debugged = getattr(node, "attr", "") == "set_trace"
            if isinstance(node, _TIED_TO_FRAME) or name in _FRAME_READERS:
                return False
            if is_mangled or is_debugged:
                return False
        return starts_its_line and not isinstance(first, _SCOPES)

    def outlined(self, steps: Mapping[Lines, Any]) -> tuple[CodeType, dict[Lines, CodeType]]:
        """The code in which each object runs its step, and the code of each step."""
        tree, body = self._parse()
        markers = {f"<step at {lines.start}>": step for lines, step in steps.items()}
        for marker, lines in zip(markers, steps):
            block, start, end = _exactly(body, lines)
            block[start:end] = self._replacement(block[start:end], marker, body)
        ast.fix_missing_locations(tree)
        place = self.code.co_name, self.code.co_firstlineno
        code = next(
            each
            for each in _codes_in(self._compile(tree))
            if (each.co_name, each.co_firstlineno) == place or self._is_module
        )
        names = {
            field: getattr(code, field)
            for field in ("co_name", "co_qualname")
            if hasattr(code, field)
        }
        own = {
            each.co_firstlineno: each.replace(**names)
            for each in code.co_consts
            if type(each) is CodeType and each.co_name == _OUTLINED
        }
        constants = [markers.get(c, c) if type(c) is str else c for c in code.co_consts]
        return code.replace(co_consts=tuple(constants)), {at: own[at.start] for at in steps}

    def _parse(self) -> tuple[ast.Module, list[ast.stmt]]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(self._text)
        if self._is_module:
            return tree, tree.body
        for node in _definitions(tree):
            line = (
                min(each.lineno for each in node.decorator_list)
                if node.decorator_list
                else node.lineno
            )
            if (node.name, line) == (self.code.co_name, self.code.co_firstlineno):
                return tree, node.body
        raise ValueError

    def _compile(self, tree: ast.Module) -> CodeType:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code: CodeType = compile(tree, self.code.co_filename, "exec", dont_inherit=True)
        return code

    def _replacement(self, original: list[Any], marker: str, body: list[Any]) -> list[ast.stmt]:
        # The whole of the step's first line, under which a traceback draws no carets.
        line = self._text.split("\n")[original[0].lineno - 1]
        columns = original[0].col_offset, len(line.rstrip().encode())

        def parsed(text: str) -> list[Any]:
            given = "lambda: None" if self._is_module else "FUNCTION"
            tree = ast.parse(text.replace("STEP", repr(marker)).replace("FUNCTION", given))
            for node in ast.walk(tree):
                if getattr(node, "id", None) == "FUNCTION":
                    node.id = _OUTLINED  # type: ignore[attr-defined]
                if hasattr(node, "lineno"):
                    node.lineno = node.end_lineno = original[0].lineno  # type: ignore[attr-defined]
                    node.col_offset, node.end_col_offset = columns  # type: ignore[attr-defined]
            return tree.body

        exits = _Exits()
        (definition,) = parsed("def step(): pass")
        definition.name = _OUTLINED
        definition.body = [
            *self._declarations(original, body),
            *map(exits.visit, copy.deepcopy(original)),
        ]
        entry, attempt = parsed(_IN_PLACE_OF_STEP)
        choice = attempt.body[0]
        choice.body += [each for kind in exits.kinds for each in parsed(_EXITS[kind])]
        choice.orelse = original
        if self._is_module:
            # The function needs no closure, and its name would be one more global.
            (unreached,) = parsed("if STEP is None: pass")
            unreached.body, definition = [definition], unreached
        return [entry, definition, attempt]

    def _declarations(self, step: list[ast.stmt], body: list[ast.stmt]) -> list[ast.stmt]:
        code, bound = self.code, names_bound_by(step)
        own = (
            set() if self._is_module else {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        )
        shared = sorted((bound & own) - self._temporaries(step, body))
        declarations: list[ast.stmt] = [ast.Nonlocal(shared)] if shared else []
        if bound - own:
            declarations.append(ast.Global(sorted(bound - own)))
        return declarations

    def _temporaries(self, step: list[ast.stmt], body: list[ast.stmt]) -> set[str]:
        """The locals that only the step uses, and anew each time. No graph has to return them."""
        if self._is_module:
            return set()
        program, lines = program_of(self.code), lines_of(step)
        start = next(i for i, each in enumerate(program.instructions) if each.line in lines)
        live = {program.slots[slot] for slot in live_slots(program)[start]}
        nodes = (node for each in body for node in ast.walk(each))
        outside = {n.id for n in nodes if isinstance(n, ast.Name) and n.lineno not in lines}
        return set(self.code.co_varnames) - set(self.code.co_cellvars) - live - outside


class _Exits(ast.NodeTransformer):
    """Turns each way of leaving the step early into a result that names it."""

    def __init__(self) -> None:
        self.kinds: dict[Any, None] = {}
        self._is_in_loop = False

    def visit(self, node: Any) -> Any:
        if isinstance(node, (*_SCOPES, ast.expr)):
            return node
        if isinstance(node, ast.AnnAssign):
            node.simple = 0  # Or its name could not be another scope's.
        if isinstance(node, ast.Return) or (type(node) in _EXITS and not self._is_in_loop):
            self.kinds[type(node)] = None
            value = getattr(node, "value", None) or ast.Constant(None)
            result = ast.Tuple([ast.Constant(type(node).__name__), value], ast.Load())
            return ast.copy_location(ast.Return(result), node)
        if not isinstance(node, _LOOPS):
            return self.generic_visit(node)
        before, self._is_in_loop = self._is_in_loop, True
        node.body = [*map(self.visit, node.body)]
        self._is_in_loop = before
        node.orelse = [*map(self.visit, node.orelse)]
        return node


def lines_of(statements: Sequence[ast.stmt]) -> Lines:
    return range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1)


def names_bound_by(nodes: Collection[Any]) -> set[str]:
    """In their own scope."""
    names = set()
    for node in nodes:
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.comprehension):
            parts.remove(node.target)
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            names.add(name)  # A definition, an `except` clause, or a pattern.
        if not isinstance(node, _SCOPES):
            names |= names_bound_by(parts)
    return names


def counters_of(loops: Sequence[ast.stmt]) -> set[str]:
    """The variables that the loops run through, or add to."""
    nodes = (node for loop in loops for node in ast.walk(loop))
    return names_bound_by([n.target for n in nodes if isinstance(n, (ast.For, ast.AugAssign))])


def _definitions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child
        if not isinstance(child, ast.expr):
            yield from _definitions(child)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _codes_in(constant)


def _path_to(block: list[ast.stmt], line: int) -> Iterator[tuple[list[ast.stmt], int]]:
    """Each block around the line, and the line's place in it. Handlers are not entered."""
    for place, statement in enumerate(block):
        if line in lines_of([statement]):
            yield block, place
            if not isinstance(statement, _SCOPES):
                for field in ("body", "orelse"):
                    yield from _path_to(getattr(statement, field, []), line)
            return


def _exactly(body: list[ast.stmt], lines: Lines) -> tuple[list[ast.stmt], int, int]:
    block, start = next(
        (block, place)
        for block, place in _path_to(body, lines.start)
        if block[place].lineno == lines.start
    )
    return block, start, start + sum(each.lineno in lines for each in block[start:])
