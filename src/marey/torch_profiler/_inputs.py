"""An operator's inputs, from marey's JSON to the values that torch.profiler's events hold."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

_WORDS = {"": None, "True": True, "False": False}


class Inputs(NamedTuple):
    input_shapes: list[list[int]]
    concrete_inputs: list[Any]
    input_dtypes: list[str]
    structured_input_shapes: list[Any]
    structured_input_strides: list[Any]


def parse_inputs(members: str | None) -> Inputs:
    found = json.loads(f"{{{members or ''}}}")
    dims, types = found.get("Input Dims", []), found.get("Input type", [])
    return Inputs(
        [[] if kind == "TensorList" else each for each, kind in zip(dims, types, strict=True)],
        [_parse_value(text) for text in found.get("Concrete Inputs", [])],
        types,
        dims,
        found.get("Input Strides", []),
    )


def _parse_value(text: str) -> Any:
    if text.startswith("["):
        return [_parse_value(item) for item in text[1:-1].split(", ")] if text != "[]" else []
    if text in _WORDS:
        return _WORDS[text]
    return int(text) if text.removeprefix("-").isdigit() else float(text)
