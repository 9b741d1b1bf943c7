import pytest

from sparkdl_sync.errors import first_line


@pytest.mark.parametrize(
    ("error", "line"),
    [(OSError("No room\nat all"), "No room"), (ValueError("\n  Late\n"), "Late"), (MemoryError(), "MemoryError")],
)
def test_every_exception_has_a_first_line(error, line):
    assert first_line(error) == line
