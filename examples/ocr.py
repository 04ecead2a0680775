"""Reads a picture through PaddleOCR, on Paddle's predictors and on SOT's, and draws the boxes.

    ./nox -s ocr -- page.png
    ./nox -s ocr -- page.png --detector MODELS/det --recogniser MODELS/rec

PaddleOCR downloads its mobile models once, unless you name folders with your own.
"""

import argparse
import os
import time
from pathlib import Path

os.environ.setdefault("PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK", "True")

import cv2
import numpy as np
import yaml
from paddleocr import PaddleOCR

import sot_core

MODELS = {"detection": "PP-OCRv5_mobile_det", "recognition": "PP-OCRv5_mobile_rec"}
GREEN = 0, 160, 0


def model_options(role, folder):
    """A folder from PaddleOCR's exporter says which model it holds."""
    if folder is None:
        return {f"text_{role}_model_name": MODELS[role]}
    name = yaml.safe_load((folder / "inference.yml").read_text("utf-8"))["Global"]["model_name"]
    return {f"text_{role}_model_name": name, f"text_{role}_model_dir": str(folder)}


def read(picture, options):
    """The result, and the seconds that it takes once the pipeline has run."""
    ocr = PaddleOCR(
        **model_options("detection", options.detector),
        **model_options("recognition", options.recogniser),
        use_doc_orientation_classify=False,
        use_doc_unwarping=False,
        use_textline_orientation=False,
        device="cpu",
        cpu_threads=options.threads,
        enable_mkldnn=False,  # With it, Paddle 3.3.1 raises an error. SOT takes no notice.
    )
    sot_core.wait_until_compiled()
    ocr.predict(picture)
    started = time.perf_counter()
    (result,) = ocr.predict(picture)
    return result, time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", type=Path)
    parser.add_argument("--detector", type=Path, metavar="FOLDER")
    parser.add_argument("--recogniser", type=Path, metavar="FOLDER")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--output", type=Path, help="by default IMAGE-boxes.png, in this folder")
    options = parser.parse_args()
    if (picture := cv2.imread(str(options.image))) is None:
        parser.error(f"{options.image} is not a picture that OpenCV can read")
    for folder in filter(None, (options.detector, options.recogniser)):
        if not (folder / "inference.yml").is_file():
            parser.error(f"{folder} has no inference.yml, so it is no model of PaddleOCR 3")

    paddles, paddles_seconds = read(picture, options)
    sot_core.install(everything=True)  # What `python -m sot_core --all` does.
    ours, seconds = read(picture, options)

    print(*ours["rec_texts"], sep="\n")
    verdict = "the same text" if ours["rec_texts"] == paddles["rec_texts"] else "a different text"
    print(f"\nPaddle without oneDNN: {paddles_seconds:.2f} s")
    print(f"SOT: {seconds:.2f} s, {paddles_seconds / seconds:.1f}x as fast, with {verdict}")
    output = options.output or Path(f"{options.image.stem}-boxes.png")
    cv2.polylines(picture, [np.int32(box) for box in ours["rec_polys"]], True, GREEN, 2)
    if not cv2.imwrite(str(output), picture):
        parser.error(f"{output} cannot be written")
    print(f"The boxes are in {output}")


if __name__ == "__main__":
    main()
