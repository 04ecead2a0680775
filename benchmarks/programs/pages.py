"""Pictures of text whose words are known."""

import io
import random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

WORDS = [
    "invoice",
    "total",
    "amount",
    "customer",
    "payment",
    "delivery",
    "account",
    "number",
    "quarter",
    "revenue",
    "growth",
    "report",
    "the",
    "of",
    "and",
    "with",
    "for",
    "service",
    "contract",
    "date",
    "2031",
    "15.90",
    "No.4471",
    "warehouse",
    "order",
    "shipped",
    "balance",
    "Berlin",
    "Jakarta",
    "7,250",
    "refund",
    "quantity",
    "freight",
    "signature",
    "approved",
]
SIZES = [
    (760, 1000, 12),
    (1240, 1754, 22),
    (1100, 760, 9),
    (900, 1280, 16),
    (800, 1130, 13),
    (1000, 1400, 7),
]


def page(number, sizes=SIZES, *, worn=False):
    """Returns a picture as a BGR array, and its lines. A worn one is hard enough to be misread."""
    chance = random.Random(number)
    width, height, count = sizes[number % len(sizes)]
    picture, lines = Image.new("RGB", (width, height), (250, 249, 245)), []
    pen = ImageDraw.Draw(picture)
    for row in range(count):
        font = ImageFont.load_default(chance.choice([15, 17, 20] if worn else [22, 26, 30]))
        text = " ".join(chance.choices(WORDS, k=chance.randint(1, 7)))
        while " " in text and pen.textlength(text, font) > width - 110:
            text = text.rpartition(" ")[0]
        pen.text(
            (40 + chance.randint(0, 20), 50 + row * (height - 100) // count),
            text,
            (20, 20, 20),
            font,
        )
        lines.append(text)
    if worn:
        noise = np.random.default_rng(number).normal(0, 12, (height, width, 1))
        grainy = np.asarray(picture.filter(ImageFilter.GaussianBlur(1.0))) + noise
        Image.fromarray(grainy.clip(0, 255).astype("uint8")).save(
            scan := io.BytesIO(), "JPEG", quality=40
        )
        picture = Image.open(scan)
    return np.ascontiguousarray(np.asarray(picture)[..., ::-1]), lines
