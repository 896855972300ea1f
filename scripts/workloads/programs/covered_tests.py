"""Runs its own tests with pytest, and prints the coverage that was measured."""

import json
import sys
from pathlib import Path

import pytest

import marey


@pytest.mark.parametrize("limit", range(20))
def test_sum_of_a_range(limit: int) -> None:
    with marey.span("check"):
        assert sum(range(limit + 1)) == limit * (limit + 1) // 2


if __name__ == "__main__":
    flags = ["--cov=.", "--cov-branch", "--cov-report=json", "--no-header", "--no-summary", "-qq"]
    status = pytest.main([__file__, *flags])
    print(json.loads(Path("coverage.json").read_text())["totals"])
    sys.exit(status)
