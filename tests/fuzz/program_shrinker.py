"""Makes a failing program smaller, one edit of its syntax tree at a time."""

import ast


def shrink(source, still_fails):
    tree = ast.parse(source)
    best = source
    while True:
        before = best
        for _ in _edits(tree, lambda: _fails(tree, still_fails)):
            best = ast.unparse(tree) + "\n"
        if best == before:
            return best


def _fails(tree, still_fails):
    source = ast.unparse(tree) + "\n"
    try:
        compile(source, "<program>", "exec")
    except SyntaxError:
        return False
    return still_fails(source)


def _edits(node, fails):
    """Tries the edits inside a node, and yields after each one that is kept."""
    for field, value in ast.iter_fields(node):
        if isinstance(value, list):
            yield from _list_edits(value, fails)
        elif isinstance(value, ast.expr):
            holder = vars(node)
            for smaller in _replacements(value):
                holder[field] = smaller[0]
                if fails():
                    yield
                    break
                holder[field] = value
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.JoinedStr):
            yield from _edits(child, fails)


def _list_edits(items, fails):
    for index in reversed(range(len(items))):
        item = items[index]
        for smaller in _replacements(item):
            items[index : index + 1] = smaller
            if fails():
                yield
                break
            items[index : index + len(smaller)] = [item]


def _replacements(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [[]]
    if isinstance(node, ast.stmt):
        blocks = [getattr(node, name, None) for name in ("body", "orelse", "finalbody")]
        return [[], *filter(None, blocks)]
    if not isinstance(node, ast.expr) or isinstance(node, (ast.Name, ast.Constant)):
        return []
    parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    is_call = isinstance(node, ast.Call)
    return [[ast.Constant(1, None)], *([part] for part in parts[is_call:])]
