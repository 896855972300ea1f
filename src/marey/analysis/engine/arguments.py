"""Reads members of the column `args`, which is JSON without spaces, without parsing all of it."""

from __future__ import annotations

import polars as pl


def _member(key: str, value: str) -> pl.Expr:
    return pl.col("args").str.extract(rf'[{{,]"(?:{key})":{value}')


def integer(key: str) -> pl.Expr:
    """`key` is a regular expression. A number in quotes will do."""
    return _member(key, r'"?(-?[0-9]+)').cast(pl.Int64, strict=False)


def number(key: str) -> pl.Expr:
    return _member(key, r'"?(-?[0-9][-+.0-9eE]*)').cast(pl.Float64, strict=False)


def text(key: str) -> pl.Expr:
    """With its escapes as they are."""
    return _member(key, r'"?((?:[^"\\,}]|\\.)*)')


def integer_lists(key: str) -> pl.Expr:
    """As JSON text."""
    return _member(key, r"(\[[-\[\],0-9]*\])")


def texts(key: str) -> pl.Expr:
    """As JSON text."""
    return _member(key, r'(\[(?:"(?:[^"\\]|\\.)*",?)*\])')
