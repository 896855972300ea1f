"""Estimates floating-point operations from an operator's input shapes.

A multiply and an add count as two. Only the operators that do the work get an estimate, not those
that call them, so the estimates can be added up.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from math import prod
from typing import Any

import polars as pl

Dims = list[list[int]]
Formula = Callable[[Dims, list[str]], int]


def _matmul(first: int) -> Formula:
    return lambda dims, _: 2 * prod(dims[first]) * dims[first + 1][-1]


def _elementwise(dims: Dims, _: list[str]) -> int:
    return prod(dims[0])


def _per_axis(text: str, axes: int) -> list[int]:
    values: list[int] = json.loads(text)
    return values * axes if len(values) == 1 else values


def _convolution(dims: Dims, concrete: list[str]) -> int:
    inputs, (filters, depth, *kernel) = dims[:2]
    axes = len(kernel)
    strides, dilations = _per_axis(concrete[3], axes), _per_axis(concrete[5], axes)
    paddings = _per_axis("[0]" if concrete[4] in ("valid", "same") else concrete[4], axes)
    places = [
        size
        if concrete[4] == "same"
        else (size + 2 * pad - dilation * (width - 1) - 1) // stride + 1
        for size, pad, dilation, width, stride in zip(
            inputs[-axes:], paddings, dilations, kernel, strides, strict=True
        )
    ]
    return 2 * prod(inputs[: -axes - 1]) * prod(places) * filters * depth * prod(kernel)


def _transposed_convolution(dims: Dims, _: list[str]) -> int:
    return 2 * prod(dims[0]) * prod(dims[1][1:])


def _convolution_backward(dims: Dims, concrete: list[str]) -> int:
    gradient, inputs, weight = dims[:3]
    forward = 2 * prod(inputs if concrete[7] == "True" else gradient) * prod(weight[1:])
    return forward * concrete[10].split(",")[0].count("True") + forward * concrete[10].split(",")[
        1
    ].count("True")


def _attention(query: int, score_products: int, value_products: int) -> Formula:
    """A causal mask is not taken off, since kernels differ in how much they skip."""

    def formula(dims: Dims, _: list[str]) -> int:
        queries, keys, values = dims[query : query + 3]
        widths = score_products * queries[-1] + value_products * values[-1]
        return 2 * prod(queries[:-1]) * keys[-2] * widths

    return formula


_ATTENTION_KERNELS = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
)
_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_scaled_mm"), _matmul(0)),
    **dict.fromkeys(("aten::addmm", "aten::baddbmm"), _matmul(1)),
    **dict.fromkeys(("aten::add", "aten::mul"), _elementwise),
    **dict.fromkeys(("aten::conv1d", "aten::conv2d", "aten::conv3d"), _convolution),
    **{f"aten::conv_transpose{axes}d": _transposed_convolution for axes in (1, 2, 3)},
    "aten::convolution_backward": _convolution_backward,
    **{f"aten::_scaled_dot_product_{kind}": _attention(0, 1, 1) for kind in _ATTENTION_KERNELS},
    # The scores are computed again, and then four gradients.
    **{
        f"aten::_scaled_dot_product_{kind}_backward": _attention(1, 3, 2)
        for kind in _ATTENTION_KERNELS
    },
}


@functools.lru_cache(maxsize=1 << 16)
def _estimate(name: str, inputs: str) -> int | None:
    parsed: dict[str, Any] = json.loads(f"{{{inputs}}}")
    try:
        flops = _FORMULAS[name](parsed["Input Dims"], parsed["Concrete Inputs"])
    except (LookupError, ValueError, TypeError, ZeroDivisionError):  # Not the usual overload.
        return None
    return flops if isinstance(flops, int) and 0 < flops < 2**63 else None


def add_flops(batch: pl.DataFrame) -> pl.DataFrame:
    """As the column `flops`, and in `args`."""
    if "inputs" not in batch.columns:
        return batch
    keys = ["name", "inputs"]
    is_known = pl.col("name").is_in(list(_FORMULAS)) & (pl.col("inputs") != "")
    distinct = batch.select(keys).filter(is_known).unique()
    estimates = pl.Series([_estimate(*row) for row in distinct.rows()], dtype=pl.Int64)
    batch = batch.join(distinct.with_columns(flops=estimates), keys, "left", maintain_order="left")
    with_flops = pl.concat_str(
        pl.col("args").str.strip_suffix("}"), pl.lit(',"flops":'), "flops", pl.lit("}")
    )
    return batch.with_columns(args=pl.coalesce(with_flops, "args"))
