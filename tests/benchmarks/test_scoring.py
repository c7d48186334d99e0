"""The scoring benchmark runs. It checks each of its plain forms against ours as it goes."""

import pytest

from benchmarks import report, scoring


@pytest.mark.slow
def test_every_case_has_our_time_beside_a_floor():
    rows = list(scoring.run(scoring.TINY))
    lines = report.table(rows).splitlines()[2:]
    assert len(lines) == 5
    assert all("times the floor" in line and "; floor " in line for line in lines)
    assert sum("at ten times the rows" in line for line in lines) == 4
