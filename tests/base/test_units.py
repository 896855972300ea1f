import pytest

from marey.base.units import parse_duration_ns

pytestmark = pytest.mark.quick

SECOND = 10**9


@pytest.mark.parametrize(
    ("text", "nanoseconds"),
    [
        ("7ns", 7),
        ("20us", 20_000),
        ("20\u00b5s", 20_000),
        ("20\u03bcs", 20_000),
        (" 500 MS ", SECOND // 2),
        ("2", 2 * SECOND),
        ("2.s", 2 * SECOND),
        (".5", SECOND // 2),
        ("4.35s", 4_350_000_000),  # A float falls short of it.
        ("1.5m", 90 * SECOND),
        ("5min", 300 * SECOND),
        ("1h", 3600 * SECOND),
        ("0." + "3" * 5000, 333_333_333),
        ("9" * 18 + "h", 2**61),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_duration_is_read_exactly(text, nanoseconds):
    assert parse_duration_ns("--delay", text) == nanoseconds


@pytest.mark.parametrize("text", ["", ".", "s", "-1s", "1e3", "1d", "1 2", "nan", "9" * 19])
def test_what_is_no_duration_is_refused_under_the_arguments_name(text):
    with pytest.raises(ValueError, match=r"--delay cannot be .* Give a time such as"):
        parse_duration_ns("--delay", text)
