from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agcn_core.errors import AgcnError
from agcn_core.time_parsing import MIN_MILLISECOND_TIMESTAMP, parse_time

END_OF_YEAR_9999 = 253_402_300_800_000


@given(st.integers(MIN_MILLISECOND_TIMESTAMP, END_OF_YEAR_9999 - 1))
def test_every_spelling_of_a_time_gives_one_timestamp(milliseconds):
    time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds)
    spellings = milliseconds, float(milliseconds), str(milliseconds), time, time.isoformat()
    assert [parse_time(spelling) for spelling in spellings] == [milliseconds] * 5


@pytest.mark.parametrize("value", [END_OF_YEAR_9999, 1e30, float("inf"), float("nan")])
def test_number_outside_the_calendar_is_refused(value):
    with pytest.raises(AgcnError, match="neither ISO 8601 nor a Unix time"):
        parse_time(value)
