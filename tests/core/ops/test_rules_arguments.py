"""The rules' defaults, and seeded random arguments where the corners are many."""

import inspect
import random
import re

import pytest
from rule_cases import eager_takes, tensors_for
from test_rules import check

from sot_core.ops import Unlowerable
from sot_core.ops.rules import table

CHOICES = {
    "size": ["1", "2", "3", "[2, 3]", "[4, 1]"],
    "stride": ["1", "2", "3", "[2, 1]"],
    "padding": ["0", "1", "[1, 0]", "[0, 1, 1, 2]", "'SAME'", "'valid'"],
    "flag": ["True", "False"],
    "mode": ["'nearest'", "'bilinear'", "'bicubic'"],
    "length": ["1", "2", "5", "8", "11", "16", "23"],
    "scale": ["0.5", "1.0", "1.1", "1.5", "2", "2.3", "3"],
    "bit": ["0", "1"],
    "part": ["0", "-1", ":", "None", "1:", ":-1", "::2", "::-1", "5:1:-2", "-20:20"],
    # Paddle reads out of bounds if these meet a negative step.
    "fancy": ["0", ":", "None", "1:", "::2", "[1, 0]", "[[0], [-1]]", "place % 2"],
    "plain": [
        "0",
        "-1",
        "slice(None)",
        "slice(1, None)",
        "slice(None, None, 2)",
        "slice(3, 0, -2)",
    ],
}
TEMPLATES = [
    "F.conv2d(img, filters, None, <stride>, <padding>, <stride>)",
    "F.conv2d_transpose(img, grouped, None, <stride>, <padding>, <bit>, dilation=<size>, groups=2)",
    "F.max_pool2d(img, <size>, <stride>, <padding>, ceil_mode=<flag>)",
    "F.avg_pool2d(img, <size>, <stride>, <padding>, <flag>, <flag>)",
    "F.avg_pool1d(seq, 3, <bit> + 1, <bit>, <flag>, <flag>)",
    "F.avg_pool3d(img[None], 3, 2, <bit>, <flag>, <flag>)",
    "F.adaptive_avg_pool2d(img, [<length>, <length>])",
    "F.interpolate(img, [<length>, <length>], None, <mode>, <flag>, <bit>)",
    "F.interpolate(img, None, [<scale>, <scale>], <mode>, <flag>, <bit>)",
    "img[<part>, <part>, <part>]",
    "img[<part>, ..., <part>]",
    "img[<fancy>, <fancy>, <fancy>, <fancy>]",
    "assigned(img, (<plain>, <plain>, <plain>), s)",
]


@pytest.mark.once
@pytest.mark.parametrize("template", TEMPLATES)
def test_rule_agrees_with_eager_or_declines(template, count=12):
    source, compared = random.Random(template), 0
    for _ in range(count):
        expression = re.sub(r"<(\w+)>", lambda key: source.choice(CHOICES[key[1]]), template)
        if not eager_takes(expression, 3, 5):
            continue
        try:
            check(expression, tensors_for(expression, 3, 5))
            compared += 1
        except Unlowerable:
            continue
        except AssertionError as error:
            raise AssertionError(expression) from error
    assert compared >= count / 4


def numeric_defaults(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {p.name: p.default for p in parameters if isinstance(p.default, (int, float))}


def test_rules_have_the_defaults_of_the_installed_paddle():
    compared = 0
    for path, rule in table._RULES.items():
        ours, theirs = numeric_defaults(rule), numeric_defaults(table._find(path))
        for name in ours.keys() & theirs.keys():
            assert ours[name] == theirs[name], (path, name)
            compared += 1
    assert compared > 100
