"""A call of an operator counts once, however often it passes torch's dispatcher on its way.

Under a TorchDispatchMode or for a tensor subclass, torch hands the operator to Python, inside a
range of its own. The handler then calls the operator again, and that is recorded too. An operator
that calls itself has no such range in between, so real recursion keeps all its calls.
"""

from __future__ import annotations

import polars as pl

from marey.analysis.engine.tree import Tree, follow

HANDLERS = ("PythonDispatchMode", "PythonSubclass")


def repeated_calls(names: pl.Series, callers: pl.Series) -> pl.Series:
    """For each row, that of the call which it only repeats, or null.

    `callers` has the row of the innermost operator around each. Handlers are operators.
    """
    handled = callers.gather(callers)
    is_repeat = names.is_in(HANDLERS).gather(callers) & (names.gather(handled) == names)
    return pl.select(pl.when(is_repeat).then(handled)).to_series()


def first_dispatches(tree: Tree) -> pl.Series:
    """For each event, the row of the program's own call: its own, unless it only repeats one."""
    is_operator = tree.mask(pl.col("category") == "cpu_op")
    names = tree.events["name"]
    if not names.filter(is_operator).is_in(HANDLERS).any():
        return tree.rows
    repeated = repeated_calls(names, tree.nearest(is_operator).gather(tree.parents))
    first = repeated.zip_with(is_operator & repeated.is_not_null(), tree.rows)
    return follow(first)
