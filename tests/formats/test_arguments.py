"""The arguments that analyses use, as typed columns."""

import json

import polars as pl
import pytest
from support import REPOSITORY

import marey
from marey.trace.arguments import args_with_columns, with_arguments
from marey.trace.stream import ARGUMENT_COLUMNS

pytestmark = [pytest.mark.one_python, pytest.mark.quick]


@pytest.mark.parametrize(
    ("args", "name", "value"),
    [
        ({"bytes": 2**62 + 1}, "bytes", 2**62 + 1),
        ({"size": 1, "bytes": "4096"}, "bytes", 4096),
        ({"bytes": 8.0}, "bytes", 8),
        ({"bytes": "nan"}, "bytes", None),
        ({"inner": {"bytes": 1}, "note": '"bytes":2'}, "bytes", None),
        ({"est. achieved occupancy %": 12.5}, "occupancy_percent", 12.5),
        ({"Input dims": [[2, 3], [[1]], []]}, "shapes", "[[2,3],[[1]],[]]"),
        ({"Input Dims": "none"}, "shapes", None),
        ({"Module Hierarchy": 'a,b}/"é\U0001f600'}, "module_hierarchy", 'a,b}/"é\U0001f600'),
        ({"Process Group Name": 0}, "group", "0"),
        ({"Process Group Name": None}, "group", None),
    ],
)
def test_a_value_is_read_from_args_and_written_back(args, name, value):
    events = pl.DataFrame({"args": [None, json.dumps(args, separators=(",", ":")), "{}"]})
    typed = with_arguments(events, name)
    assert (typed[name].to_list(), typed[name].dtype) == (
        [None, value, None],
        ARGUMENT_COLUMNS[name],
    )
    bare = typed.with_columns(args=pl.lit("{}"))
    assert with_arguments(bare.select(args=args_with_columns(bare)), name)[name].equals(typed[name])


def test_no_events_give_empty_columns():
    typed = with_arguments(pl.DataFrame(schema={"args": pl.String}), *ARGUMENT_COLUMNS)
    assert typed.drop("args").schema == pl.Schema(ARGUMENT_COLUMNS) and typed.is_empty()


def test_a_recordings_numbers_are_columns_that_agree_with_its_args():
    table = marey.load(REPOSITORY / "tests/compatibility/format-1.marey")._table
    events = pl.concat((it for p in table.processes for it in table.batches(p)), how="diagonal")
    given = [name for name in ARGUMENT_COLUMNS if name in events.columns]
    assert {"bytes", "address", "total_allocated", "sequence_number"} <= set(given)
    assert with_arguments(events.select("args"), *given).select(given).equals(events.select(given))
    assert with_arguments(events.with_columns(args=pl.lit("{}")), *given)[given].equals(
        events[given]
    )
