"""The program that calls paddle2onnx. Its arguments are three paths and an opset version."""

import re
import sys
from pathlib import Path


def main(program: str, weights: str, output: str, opset_version: str) -> None:
    import paddle2onnx

    # When paddle2onnx gives up on an operator, it does not say which.
    text = Path(program).read_text("utf-8", errors="replace")
    used = set(re.findall(r'"#":"1\.(\w+)","A"', text)) - {"data", "fetch"}
    supported = paddle2onnx.paddle2onnx_cpp2py_export.get_all_supported_operators_pir()
    if lacking := sorted(name for name in used if {name, name.rstrip("_")}.isdisjoint(supported)):
        print(f"[ERROR] It has no rule for: {', '.join(lacking)}", flush=True)
    paddle2onnx.export(program, weights, output, int(opset_version), optimize_tool=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
