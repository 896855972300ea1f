"""Estimates floating-point operations from an operator's input shapes.

A multiply and an add count as two. Of an operator and the one that it calls to do the work, only
one gets an estimate, so the estimates can be added up.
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


def _plain_convolution(dims: Dims, concrete: list[str]) -> int:
    inputs, (filters, depth, *kernel) = dims[:2]
    axes = len(kernel)
    settings = (_per_axis(text, axes) for text in concrete[3:6])  # Strides, paddings, dilations.
    places = [
        (size + 2 * padding - dilation * (width - 1) - 1) // stride + 1
        for size, width, stride, padding, dilation in zip(
            inputs[-axes:], kernel, *settings, strict=True
        )
    ]
    return 2 * prod(inputs[: -axes - 1]) * prod(places) * filters * depth * prod(kernel)


def _any_convolution(dims: Dims, concrete: list[str]) -> int:
    return (_transposed_convolution if concrete[6] == "True" else _plain_convolution)(
        dims, concrete
    )


def _transposed_convolution(dims: Dims, _: list[str]) -> int:
    return 2 * prod(dims[0]) * prod(dims[1][1:])


def _convolution_backward(dims: Dims, concrete: list[str]) -> int:
    gradient, inputs, weight = dims[:3]
    forward = 2 * prod(inputs if concrete[7] == "True" else gradient) * prod(weight[1:])
    return forward * concrete[10].rpartition(",")[0].count("True")  # Not the bias's gradient.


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
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::_addmm_activation"), _matmul(1)),
    **dict.fromkeys(("aten::baddbmm", "aten::baddbmm_"), _matmul(1)),
    **dict.fromkeys(("aten::mv", "aten::dot"), lambda dims, _: 2 * prod(dims[0])),
    **dict.fromkeys(("aten::addmv", "aten::addmv_"), lambda dims, _: 2 * prod(dims[1])),
    **dict.fromkeys(("aten::add", "aten::mul"), _elementwise),
    **dict.fromkeys(("aten::conv1d", "aten::conv2d", "aten::conv3d"), _plain_convolution),
    **{f"aten::conv_transpose{axes}d": _transposed_convolution for axes in (1, 2, 3)},
    "aten::convolution": _any_convolution,
    "aten::convolution_backward": _convolution_backward,
    **{f"aten::_scaled_dot_product_{kind}": _attention(0, 1, 1) for kind in _ATTENTION_KERNELS},
    # The scores are computed again, and then four gradients.
    **{
        f"aten::_scaled_dot_product_{kind}_backward": _attention(1, 3, 2)
        for kind in _ATTENTION_KERNELS
    },
}
OPERATORS = tuple(_FORMULAS)


def estimate(name: str, dims: str, concrete: str) -> int | None:
    """Takes `Input Dims` and `Concrete Inputs` as JSON."""
    return _estimate(name, f'"Input Dims":{dims},"Concrete Inputs":{concrete}')


@functools.lru_cache(maxsize=1 << 16)
def _estimate(name: str, inputs: str) -> int | None:
    try:
        parsed: dict[str, Any] = json.loads(f"{{{inputs}}}")
        dims = parsed["Input Dims"]
        # A list of tensors becomes no tensor, since a list times a size could be of any length.
        dims = [each if all(isinstance(size, int) for size in each) else [] for each in dims]
        flops = _FORMULAS[name](dims, parsed["Concrete Inputs"])
    except (LookupError, ValueError, TypeError, ZeroDivisionError, RecursionError):
        return None  # Not the usual overload.
    return flops if isinstance(flops, int) and 0 < flops < 2**63 else None


class FlopCounter:
    """Takes one process's batches, in which no operator comes later than its caller."""

    def __init__(self) -> None:
        self._parents_of_counted = pl.Series(dtype=pl.Int64)

    def add_flops(self, batch: pl.DataFrame) -> pl.DataFrame:
        """As the column `flops`, and in `args`."""
        if "inputs" not in batch.columns:
            return batch
        keys = ["name", "inputs"]
        is_known = pl.col("name").is_in(OPERATORS) & (pl.col("inputs") != "")
        distinct = batch.select(keys).filter(is_known).unique()
        estimates = pl.Series([_estimate(*row) for row in distinct.rows()], dtype=pl.Int64)
        batch = batch.join(
            distinct.with_columns(flops=estimates), keys, "left", maintain_order="left"
        )
        if "parent_id" in batch.columns:
            batch = self._count_once(batch)
        with_flops = pl.concat_str(
            pl.col("args").str.strip_suffix("}"), pl.lit(',"flops":'), "flops", pl.lit("}")
        )
        return batch.with_columns(args=pl.coalesce(with_flops, "args"))

    def _count_once(self, batch: pl.DataFrame) -> pl.DataFrame:
        """The caller keeps the estimate, unless an earlier batch has given it to the callee."""
        is_counted = pl.col("id").is_in(self._parents_of_counted.implode())
        has_caller = pl.col("parent_id").is_in(
            pl.col("id").filter(pl.col("flops").is_not_null()).implode()
        )
        batch = batch.with_columns(
            flops=pl.when(~is_counted & ~has_caller.fill_null(False)).then("flops")
        )
        self._parents_of_counted = batch.filter(pl.col("flops").is_not_null())[
            "parent_id"
        ].drop_nulls()
        return batch
