import pytest

from cwt_ext.cli.wording import for_terminal


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("shorten `window`, or see `max_gap`", "shorten --window, or see --max-gap"),
        ("Pass `dayfirst=True` or `dayfirst=False`.", "Pass --dayfirst or --monthfirst."),
        ("`linear=False`, `na=[-200]`", "--no-linear, --na -200"),
        ("`time=['Date', 'Time of day']`", "--time Date --time 'Time of day'"),
        ("`timezone=ZONE`", "--timezone ZONE"),
        ("the column '`flow`'; run `cwt fit`", "the column '`flow`'; run `cwt fit`"),
        ("a\x1b[2Jb\nc\x9b", r"a\x1b[2Jb c\x9b"),
    ],
)
def test_the_command_line_shows_arguments_as_flags(message, shown):
    assert for_terminal(message) == shown
