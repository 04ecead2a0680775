"""Writes random Python programs from a table of templates.

A variable's name gives its type. Every name is also a global, so any scope can read it, and a scope
assigns only to its parameters and to what it declares. All loops are bounded.
"""

import random
import re
import sys
import textwrap

NAMES = {
    "int": ("n", "m"),
    "float": ("r",),
    "str": ("w",),
    "tensor": ("x", "y"),
    "list": ("xs", "ys"),
    "dict": ("d", "e"),
    "set": ("s",),
    "queue": ("q",),
    "box": ("o", "p"),
    "iterator": ("it",),
}
ALL_NAMES = [name for names in NAMES.values() for name in names]

# `$kind` is an expression, `@kind` a name that may be assigned, and `$block` a nested block.
# Templates are separated by " ¦ " or by a line break.
LEAVES = {
    "int": "n ¦ m ¦ n ¦ m ¦ 0 ¦ 1 ¦ 2 ¦ 3 ¦ (-1) ¦ o.a ¦ p.a ¦ o.k ¦ len(xs)",
    "float": "r ¦ r ¦ 0.5 ¦ (-1.25) ¦ 0.0",
    "str": "w ¦ $key",
    "key": "'a' ¦ 'b' ¦ 'c' ¦ 'a' ¦ w",
    "tensor": "x ¦ y",
    "list": "xs ¦ ys ¦ xs ¦ ys ¦ o.items",
    "dict": "d ¦ e",
    "set": "s",
    "queue": "q",
    "box": "o ¦ p",
    "iterator": "it",
    "iterable": "xs ¦ ys ¦ range(2) ¦ (1, 2) ¦ it",
    "bool": "(n > 1) ¦ (m % 2) ¦ xs ¦ (n < m)",
    "any": "$int ¦ $list ¦ $tensor ¦ $box ¦ $dict ¦ $float ¦ None",
    "error": "ValueError ¦ KeyError ¦ Oops ¦ IndexError ¦ StopIteration",
    "caught": """Exception ¦ Exception ¦ Exception ¦ LookupError ¦ Oops ¦ StopIteration
        (ValueError, ArithmeticError)""",
    "arithmetic": "+ ¦ - ¦ + ¦ - ¦ & ¦ | ¦ ^",
    "comparison": "< ¦ <= ¦ == ¦ != ¦ > ¦ >=",
}
EXPRESSIONS = {
    "int": """($int $arithmetic $int) ¦ ($int $arithmetic $int) ¦ ($int * $int % 7) ¦ (-$int)
        ($int // $int) ¦ ($int % 3) ¦ ($int // -2) ¦ (2 ** ($int % 3)) ¦ abs($int) ¦ int($float)
        min($int, $int) ¦ max($iterable, default=$int) ¦ sum($iterable) ¦ round($float)
        len($list) ¦ len($dict) ¦ len($set) ¦ len($str) ¦ $list[$int] ¦ $list[-1] ¦ $list.pop()
        $list.count($int) ¦ $dict[$key] ¦ $dict.get($key, $int) ¦ $dict.pop($key, $int)
        $dict.setdefault($key, $int) ¦ $box.a ¦ $box.b ¦ $box.k ¦ $box.size ¦ Box.k
        getattr($box, $key, $int) ¦ $box.method($int, $tensor) ¦ ($int if $bool else $int)
        ($int or $int) ¦ ($int and $int) ¦ (@int := $int) ¦ $tensor.shape[0] ¦ len($tensor)
        next($iterator) ¦ next($iterator, $int) ¦ (lambda n, m=$int: $int)($int) ¦ $call ¦ $call
        $call ¦ $call ¦ Pair($int, $int).second ¦ Record($int).a ¦ Mode($int % 3).value
        bool($bool) ¦ divmod($int, 3)[1] ¦ math.floor($float) ¦ ($int, $int)[$int % 2]
        functools.reduce(operator.add, $iterable, 0) ¦ functools.partial(max, $int)($int)
        collections.Counter($iterable)[1] ¦ len(collections.deque($iterable, 2))
        $queue.popleft() ¦ $queue[$int] ¦ heapq.heappop($list) ¦ {Key($int): 1}.get(Key($int), 0)
        len({id(o), id(p), id(xs)}) ¦ len({Pair($int, 1), ($int, 1)}) ¦ $list.index($int)
        math.gcd($int, $int) ¦ ($int).bit_length() ¦ vars($box).get($key, 0) ¦ len($any)
        sorted([Key($int), Key($int), Key(1)])[1].a ¦ $tensor.size ¦ ($int >> ($int % 3))
        (lambda f: f(f, $int % 3))(lambda f, m: m and f(f, m - 1) + $int) ¦ int($bool)""",
    "float": """($float + $float) ¦ ($float * $int) ¦ ($int / $int) ¦ ($int - $float) ¦ (-$float)
        float($int) ¦ math.sin($float) ¦ math.sqrt($float) ¦ max($float, $float) ¦ ($float % 2)
        ($float // 0.5) ¦ sum([$float, $int, $float]) ¦ ($float if $bool else $int)""",
    "str": """f"{n}:{r:.1f}" ¦ f"{w!r:>{m % 5}}" ¦ str($int) ¦ ($str + $str)[:5] ¦ $str.upper()
        ('%s-%d' % ($str, $int))[:6] ¦ '/'.join($dict)[:6] ¦ repr($list)[:8] ¦ type($any).__name__
        '{}'.format($int) ¦ min($dict, default='c') ¦ $str[::-1]""",
    "tensor": """($tensor + $tensor) ¦ ($tensor - $int) ¦ ($float * $tensor) ¦ (-$tensor) ¦ x ¦ y
        $tensor.abs() ¦ $tensor.clone() ¦ $tensor[:] ¦ $tensor.add_($tensor) ¦ $tensor.scale_(0.5)
        ($tensor + $box.t) ¦ ($tensor if $bool else $tensor) ¦ paddle.maximum($tensor, $tensor)
        $tensor.reshape([-1]) ¦ ($tensor + $tensor[$int]) ¦ $tensor.detach()
        sum([$tensor * n for n in range(2)]) ¦ ($tensor - $tensor.sum())""",
    "list": """[$int, $int] ¦ [] ¦ list($iterable)[:4] ¦ $list[1:] ¦ $list[::-1] ¦ $box.items
        ($list + $list)[:5] ¦ [$int for n in $bounded] ¦ [$int for m in $bounded if $bool]
        [$int for n in range(2) for m in $bounded] ¦ sorted($iterable) ¦ $list.copy()
        sorted($list, key=lambda n: $int) ¦ [*$bounded, $int] ¦ ($list if $bool else $list)
        ([$int] * ($int % 3)) ¦ [f() for f in [lambda: $int for n in range(2)]] ¦ $list[:$int]
        Record($int, $list).items ¦ (@list := $list) ¦ copy.copy($list) ¦ list($queue)
        copy.deepcopy([$list, $list])[1] ¦ heapq.nsmallest(2, $iterable) ¦ list($tensor.shape)""",
    "dict": """{$key: $int} ¦ {'a': $int, 'b': $int} ¦ {**$dict, $key: $int} ¦ dict($dict, c=$int)
        {w: $int for w in list($dict)} ¦ $dict.copy() ¦ ($dict | $dict) ¦ dict(zip('ab', $iterable))
        collections.OrderedDict($dict) ¦ collections.defaultdict(int, $dict) ¦ d ¦ e ¦ d ¦ e""",
    "set": """{$int, $int} ¦ set($iterable) ¦ ($set | $set) ¦ ($set - {$int}) ¦ s ¦ s
        {$int for n in $bounded}""",
    "queue": "q ¦ q ¦ q ¦ collections.deque($bounded, 3) ¦ $queue.copy()",
    "box": """o ¦ p ¦ o ¦ p ¦ Box($int, $list) ¦ Child($int, $list) ¦ Slotted($int, $list)
        copy.copy($box)""",
    "iterator": """iter($iterable) ¦ reversed($list) ¦ map(lambda n: $int, $bounded) ¦ it ¦ it
        filter(lambda m: $bool, $bounded) ¦ ($int for n in $bounded) ¦ Countdown($int % 4)
        itertools.chain($iterable, $iterable) ¦ itertools.islice($iterable, 2) ¦ $generator
        (n + m for n, m in zip($iterable, $iterable)) ¦ (n - m for n, m in enumerate($iterable))
        itertools.accumulate($iterable) ¦ $generator ¦ itertools.tee($iterable)[1]
        (n + len([*g]) for n, g in itertools.groupby($iterable, lambda m: $int)) ¦ reversed($queue)
        reversed($dict.values()) ¦ itertools.takewhile(lambda n: $bool, $iterable)
        map(sum, zip($iterable, $iterable)) ¦ map(sum, enumerate($iterable, $int))""",
    "iterable": """$list ¦ $list ¦ range($int % 4) ¦ $iterator ¦ $iterator ¦ $dict.values()
        sorted($set) ¦ $queue ¦ ($int, $int) ¦ Pair($int, $int)""",
    "bool": """($int $comparison $int) ¦ ($int $comparison $int) ¦ ($float $comparison $int)
        ($int < $int <= $int) ¦ (not $bool) ¦ ($bool and $bool) ¦ ($bool or $bool) ¦ $int ¦ $list
        $dict ¦ ($int in $iterable) ¦ ($key in $dict) ¦ ($int not in $set) ¦ ($list is $list)
        ($box is $box) ¦ ($tensor is $tensor) ¦ ($dict is not $dict) ¦ ($list $comparison $list)
        ($dict == $dict) ¦ ($str == $str) ¦ isinstance($box, Child) ¦ hasattr($box, $key)
        any($bool for n in $bounded) ¦ all($iterable) ¦ ($any is None) ¦ ($set <= $set)
        (sys.exc_info()[0] is None) ¦ $decision ¦ ($dict.keys() & {$key}) ¦ (id(xs) == id(ys))""",
    "any": "$int ¦ $list ¦ $tensor ¦ $box ¦ $dict ¦ $float ¦ $str ¦ $set ¦ ($any, $any)",
}
SIMPLE_STATEMENTS = """@int = $int ¦ @int += $int ¦ @int, @int = $int, $int ¦ @float = $float
    @str = $str ¦ @tensor = $tensor ¦ @tensor = $tensor ¦ @tensor += $tensor ¦ @list = $list
    @list += $bounded ¦ @dict = $dict ¦ @set = $set ¦ @set ^= $set ¦ @box = $box
    @iterator = $iterator ¦ @int, *@list = $iterable ¦ @int = @int = $int ¦ @int, @int = $list
    $list.append($int) ¦ $list.append($int) ¦ $list[$int] = $int ¦ $list[0] += $int
    $list.extend($bounded) ¦ $list.insert($int, $int) ¦ $list.remove($int) ¦ $list.sort()
    $list.reverse() ¦ del $list[:1] ¦ $list[1:2] = $bounded ¦ $dict[$key] = $int
    $dict[$key] += $int ¦ del $dict[$key] ¦ $dict.update($dict) ¦ $dict.popitem()
    $set.add($int) ¦ $set.discard($int) ¦ $set.update($iterable) ¦ $box.a = $int ¦ $box.b += $int
    $box.size = $int ¦ $box.items = $list ¦ $box.t = $tensor[:1] ¦ setattr($box, $key, $int)
    Box.k = $int ¦ $tensor[0] = $float ¦ $tensor.add_($tensor) ¦ $tensor[1:].scale_(2.0)
    $queue.append($int) ¦ $queue.rotate($int) ¦ $queue.extendleft($bounded) ¦ @queue = $queue
    heapq.heappush($list, $int) ¦ $list.sort(key=lambda n: $int) ¦ e.move_to_end($key, $bool)
    vars($box).update($dict) ¦ log.append(sys.exc_info()[1]) ¦ log.append(lambda: $int)
    log.append($any) ¦ log.append($any) ¦ log.append($any) ¦ $call ¦ $call ¦ log.append($call)"""
RARE_STATEMENTS = """del @int ¦ del $box.b ¦ $list.clear() ¦ $dict.clear() ¦ assert $bool, $str
    raise ¦ log.append(sorted(locals().keys() & {'n', 'xs', 'o'})) ¦ globals()['m'] = $int"""
RAISES = """raise $error ¦ raise $error($int) ¦ raise $error($int) from None
    raise $error($str) from $error($int) ¦ raise problem ¦ raise $error from problem"""
COMPOUND_STATEMENTS = [
    "if $bool:\n$block",
    "if $bool:\n$block\nelse:\n$block",
    "if $bool:\n$exit",
    "for @int in $bounded:\n$loop",
    "for @int in $bounded:\n$loop\nelse:\n$block",
    "$counter = 0\nfor @int in $iterable:\n    if ($counter := $counter + 1) > 3: break\n$loop",
    "for @int, @int in enumerate($bounded):\n$loop",
    "for @int, @int in zip($iterable, range(3)):\n$loop",
    "for @str, @int in $dict.items():\n$loop",
    "$counter = 0\nwhile ($counter := $counter + 1) < 3 and $bool:\n$loop",
    "try:\n$risky\nexcept $caught:\n$block",
    "try:\n$risky\nexcept $caught as error:\n    log.append(error)\n$block",
    "try:\n$risky\nexcept $caught as error:\n$block\n    raise $error from error",
    "try:\n$risky\nexcept $caught:\n$block\n    raise",
    "try:\n$risky\nfinally:\n$cleanup",
    "try:\n$risky\nexcept $caught:\n$risky\nelse:\n$block\nfinally:\n$cleanup",
    "with Manager(log, $caught) as @int:\n$risky",
    "with Manager(log), changed($box, $int):\n$block",
    "with contextlib.suppress($caught):\n$risky",
    "with paddle.no_grad():\n$block",
    "with contextlib.ExitStack() as stack:\n    stack.enter_context(Manager(log, $caught))\n"
    "    stack.callback(lambda: log.append($int))\n$risky",
    "try:\n$risky\nfinally:\n    if $bool: return $int",
    "$closure",
    "$closure",
    "$conversation",
]
if sys.version_info >= (3, 10):
    COMPOUND_STATEMENTS += [
        "match $list:\n  case []:\n$block\n  case [@int, 1 | 2, *_] if $bool:\n$block",
        "match $any:\n  case Box(a=1) | {'a': 1}:\n$block\n  case int(@int):\n$block",
        "match $dict:\n  case {'b': @int, **@dict}:\n$block\n  case _:\n$block",
    ]
if sys.version_info >= (3, 11):
    COMPOUND_STATEMENTS += [
        "try:\n$block\n    raise ExceptionGroup(w, [$error(), Oops($int)])\n"
        "except* $caught as error:\n    log.append(error)\nexcept* Exception:\n    $simple"
    ]
BREAKS = """print($int, $str) ¦ print($list) ¦ opaque(0) ¦ opaque($any)
    @float = float($tensor.sum())"""
FALLBACKS = "dir() ¦ dir() ¦ eval('0')"
GENERATOR_USES = """log.append(next(g, None)) ¦ log.append(next(g)) ¦ log.append(g.send($int))
    log.append(g.send($int)) ¦ log.append(g.throw($error($int))) ¦ g.close() ¦ log.extend(g)"""

# What the caller changes between two calls.
CHANGES = """n = $digit ¦ m = $digit ¦ n = $digit ¦ m = $digit ¦ n += 1 ¦ n, m = m, n ¦ m = True
    r = $digit / 4 ¦ r = $digit / 4 ¦ r = -0.0 ¦ w = $key ¦ ys = xs ¦ ys = [$digit, $digit]
    xs = [$digit, $digit, $digit] ¦ xs.append($digit) ¦ o.items = xs ¦ e = d ¦ d = {'b': $digit}
    d = dict(reversed(d.items())) ¦ e = dict(e) ¦ q.append(1) ¦ s = {$digit, $digit} ¦ p = o
    o, p = p, o ¦ p = Child($digit, ys) ¦ o = Slotted($digit, xs) ¦ o.a = $digit ¦ Box.k = $digit
    y = x ¦ y = x[:] ¦ y = x + 1 ¦ x, y = vector(4, $digit), vector(4, 1) ¦ it = iter(xs)
    x, y = vector(5, -3), vector(5, $digit) ¦ x, y = vector(1, $digit), vector(1, 2)
    it = iter(range(4)) ¦ it = Countdown(3) ¦ it = reversed(ys) ¦ Child.k = $digit
    it = iter(d.values()) ¦ it = (n for n in xs) ¦ it = iter(q)"""
SETTING = """
n, m, r, w = $digit, $digit, 1.5, 'b'
x, y = vector(3, -1), vector(3, 2)
xs, ys, d, e, s = [1, 2, 3], [2, 0], {'a': 1, 'b': 2}, {'c': 3, 'a': 0}, {1, 2}
o, p, it, log = Box(1, [3]), Child(2, xs), iter([3, 1, 2, 0]), []
e, q, problem = collections.OrderedDict(e), collections.deque([2, 1], 4), Oops(7)
"""
CLASSES = """
class Box:
    k = 2
    def __init__(self, a, items):
        self.a, self.b, self.items, self.t = a, 0, items, UNIT
    @property
    def size(o):
        return o.a + $leaf
    @size.setter
    def size(o, n):
        o.b = n
    def method(o, n, x):
$method
class Child(Box):
    def method(p, m, y):
        return super().method(m + $leaf, y) + 1
UNIT = vector(1, 1)
"""


def _split(templates):
    return re.split(r" ¦ |\n\s*", templates)


def _indent(text):
    return textwrap.indent(text, "    ")


class Scope:
    def __init__(self, assignable=(), local=(), yields=None):
        self.assignable, self.local = list(assignable), list(local)
        self.yields = yields
        """None in a plain function; else whether a handler may surround a yield."""
        self.in_loop = False
        self.may_yield = yields is not None


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.break_rate = self.random.choice([0, 0, 0.02, 0.05, 0.1])
        self.fallback_rate = self.random.choice([0, 0, 0, 0.1])
        self.size = self.random.choice([1, 1, 2])
        self.scope = Scope()
        self.functions, self.generators, self.guarded_generators = [], [], []
        self.statements_left = self.serial = self.nesting = 0
        self.in_lazy_expression = self.in_method = False

    def program(self):
        self.in_method = True
        method = self.body(["o", "n", "x"], statements=1)
        self.in_method = False
        parts = [self.fill(CLASSES.replace("$method", _indent(method)), 0)]
        for _ in range(self.random.randint(0, self.size)):
            parts.append(self.function(self.size))
        parameters = self.random.sample(ALL_NAMES, self.random.randint(4, 10))
        parameters += ["x"] * ("x" not in parameters)
        parts.append(f"def main({', '.join(parameters)}):")
        parts.append(
            self.body(parameters, self.random.randint(1, 2 * self.size), result="x + 1, $any")
        )
        parts.append(self.fill(SETTING, 0))
        for _ in range(3):
            call = f"call(main, {', '.join(parameters)})"
            is_handling = self.random.random() < 0.1
            parts.append(f"try: 1 / 0\nexcept Exception: {call}" if is_handling else call)
            parts += [self.choose(CHANGES, 0) for _ in range(self.random.randrange(4))]
        return "\n".join(parts) + "\n"

    def function(self, statements):
        self.serial += 1
        name, yields = f"f{self.serial}", self.random.choice([None, None, False, True])
        parameters = self.random.sample(ALL_NAMES, self.random.randint(1, 3))
        *others, last = parameters
        signature, arguments = self.random.choice(
            [
                (last, f"${_kind_of(last)}"),
                (f"*, {last}", f"{last}=${_kind_of(last)}"),
                (f"{last}, *args, k=1, **kwargs", f"*[${_kind_of(last)}, 1], **{{'z': $int}}"),
                (f"{last}, k=2, /", f"${_kind_of(last)}"),
            ]
        )
        body = self.body(parameters, statements, yields)
        call = f"{name}({', '.join([*(f'${_kind_of(each)}' for each in others), arguments])})"
        known = {None: self.functions, False: self.generators, True: self.guarded_generators}
        known[yields].append(call)
        return f"def {name}({', '.join([*others, signature])}):\n{body}"

    def body(self, parameters, statements, yields=None, result="$int"):
        outer, left = self.scope, self.statements_left
        known = [list(each) for each in (self.functions, self.generators, self.guarded_generators)]
        shared = [name for name in self.random.sample(ALL_NAMES, 3) if name not in parameters]
        lines = [f"{'nonlocal' if name in outer.local else 'global'} {name}" for name in shared]
        self.scope = Scope([*parameters, *shared], parameters, yields)
        self.statements_left = statements
        while self.statements_left > 0:
            if yields is not None and self.random.random() < 0.6:
                lines.append(self.yielding())
            lines.append(self.sheltered() if yields is None else self.statement())
        lines += [self.yielding()] if yields is not None else []
        lines.append(self.fill(f"return {result}", 1))
        self.scope, self.statements_left = outer, left
        self.functions, self.generators, self.guarded_generators = known
        return _indent("\n".join(lines))

    def sheltered(self):
        """Mostly with a handler, or few programs would get far."""
        if self.random.random() < 0.5:
            return self.statement()
        handler = "except Exception as error:\n    log.append(error)"
        return f"try:\n{_indent(self.statement())}\n{handler}"

    def statement(self):
        self.statements_left -= 1
        chance = self.random.random
        if chance() < self.break_rate * 2:
            return self.choose(BREAKS, 1)
        if chance() < self.fallback_rate:
            return self.choose(FALLBACKS, 0)
        if self.scope.may_yield and chance() < 0.25:
            return self.yielding()
        if self.nesting < 3 and self.statements_left >= 0 and chance() < 0.5:
            return self.compound()
        text = self.choose(RARE_STATEMENTS if chance() < 0.03 else SIMPLE_STATEMENTS, self.size)
        return re.sub(r"^spare_\w+ .?= ([^=]*)$", r"log.append((\1))", text)

    def compound(self):
        template = self.random.choice(COMPOUND_STATEMENTS)
        self.serial += 1
        self.nesting += 1
        scope, may_yield = self.scope, self.scope.may_yield
        # When a dropped generator runs its handlers is up to the garbage collector.
        scope.may_yield &= bool(scope.yields) or not template.startswith(("try", "with"))
        text = self.fill(template.replace("$counter", f"c{self.serial}"), self.size)
        scope.may_yield = may_yield
        self.nesting -= 1
        return text

    def yielding(self):
        templates = "yield $int ¦ @int = (yield $int) or 0 ¦ yield from $bounded"
        if self.generators:
            templates += " ¦ @int = (yield from $generator) or 0"
        if self.guarded_generators and self.scope.yields:
            templates += f" ¦ @int = yield from {self.guarded_generators[-1]}"
        return self.choose(templates, 1)

    def block(self, *endings):
        known = [list(each) for each in (self.functions, self.generators, self.guarded_generators)]
        lines = [self.statement() for _ in range(self.random.randint(1, self.size))]
        self.functions, self.generators, self.guarded_generators = known
        return _indent("\n".join([*lines, *(self.fill(ending, 1) for ending in endings)]))

    def exit(self):
        templates = f"return $int ¦ {RAISES}" + " ¦ break ¦ continue" * 3 * self.scope.in_loop
        return self.choose(templates, 1)

    def choose(self, templates, depth):
        return self.fill(self.random.choice(_split(templates)), depth)

    def fill(self, template, depth):
        # An assignment expression is not allowed everywhere inside these.
        was_lazy = self.in_lazy_expression
        self.in_lazy_expression |= " for " in template or "lambda" in template
        text = re.sub(r"([$@])(?!property|size)([a-z]+)", lambda m: self.part(m, depth), template)
        self.in_lazy_expression = was_lazy
        return text

    def part(self, match, depth):
        sigil, kind = match.groups()
        if sigil == "@":
            names = [name for name in NAMES[kind] if name in self.scope.assignable]
            if names and not self.in_lazy_expression:
                return self.random.choice(names)
            return f"spare_{kind}"
        if special := getattr(self, f"write_{kind}", None):
            return special(depth)
        is_leaf = depth <= 0 or kind not in EXPRESSIONS or self.random.random() < 0.4
        text = self.choose(LEAVES[kind], 0) if is_leaf else self.expression(kind, depth - 1)
        is_value = kind in EXPRESSIONS and self.scope.local
        return f"opaque({text})" if is_value and self.random.random() < self.break_rate else text

    def expression(self, kind, depth):
        template = self.random.choice(_split(EXPRESSIONS[kind]))
        is_barred = (":=" in template and self.in_lazy_expression) or (
            ".method" in template and self.in_method
        )
        return self.expression(kind, depth) if is_barred else self.fill(template, depth)

    def write_digit(self, depth):
        return str(self.random.randint(-1, 4))

    def write_leaf(self, depth):
        return self.choose("1 ¦ n ¦ len(xs)" + " ¦ opaque(1)" * bool(self.break_rate), 0)

    def write_simple(self, depth):
        return self.choose(SIMPLE_STATEMENTS, 1)

    def write_bounded(self, depth):
        templates = "$list[:3] ¦ range($int % 3) ¦ (1, $int) ¦ itertools.islice($iterable, 3)"
        return self.choose(templates, depth)

    def write_decision(self, depth):
        return self.fill("bool($tensor.sum() > $int)" if self.break_rate else "$int", depth)

    def write_call(self, depth):
        if self.functions:
            return self.fill(self.random.choice(self.functions), min(depth, 1))
        return self.fill("$int" if self.in_method else "$box.method($int, $tensor)", min(depth, 1))

    def write_generator(self, depth):
        return self.fill(self.random.choice(self.generators or ["iter($list)"]), min(depth, 1))

    def write_block(self, depth):
        return self.block()

    def write_exit(self, depth):
        return _indent(self.exit())

    def write_risky(self, depth):
        ending = self.random.choice(["", "{}", "if $bool: {}"]).format(self.exit())
        return self.block(ending) if ending else self.block()

    def write_loop(self, depth):
        was_in_loop, self.scope.in_loop = self.scope.in_loop, True
        text = self.block()
        self.scope.in_loop = was_in_loop
        return text

    def write_cleanup(self, depth):
        may_yield, self.scope.may_yield = self.scope.may_yield, False
        text = self.block()
        self.scope.may_yield = may_yield
        return text

    def write_closure(self, depth):
        count = len(self.functions), len(self.generators)
        definition = self.function(statements=2)
        if len(self.functions) > count[0]:
            return f"{definition}\n{self.fill(f'log.append({self.functions[-1]})', 1)}"
        if len(self.generators) > count[1]:
            return f"{definition}\n{self.fill(f'@iterator = {self.generators[-1]}', 1)}"
        return f"{definition}\n{self.write_conversation(depth)}"

    def write_conversation(self, depth):
        if not (known := self.guarded_generators or self.generators):
            return self.write_closure(depth)
        uses = [self.choose(GENERATOR_USES, 1) for _ in range(self.random.randint(1, 3))]
        lines = ["next(g, None)", *uses]
        header = self.fill(f"with contextlib.closing({known[-1]}) as g:", 1)
        return "\n".join([header, *map(_indent, lines)])


def _kind_of(name):
    return next(kind for kind, names in NAMES.items() if name in names)


def write_program(seed):
    """A program that compiles. It makes its calls through `call(function, *arguments)`."""
    for attempt in range(100):
        source = Writer(f"{seed}/{attempt}").program()
        try:
            compile(source, "<program>", "exec")
        except SyntaxError:
            continue
        return source
    raise AssertionError("the grammar writes nothing that compiles")
