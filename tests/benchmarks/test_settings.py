"""The benchmark of settings times the rows that it is asked for."""

import pytest

from benchmarks import report, settings


@pytest.mark.slow
def test_a_chosen_row_is_timed_beside_the_one_that_it_is_compared_with():
    base, banned = rows = list(settings.run(["Banned"], tiny=True))
    assert (base["case"], banned["case"]) == (settings.BASE, "10,000 BannedSequences")
    assert banned["bases"] == pytest.approx(banned["us"] / base["us"])
    assert "1.00 times the base" in report.table(rows)


def test_a_word_that_names_no_row_is_refused():
    with pytest.raises(ValueError, match="no row's name holds 'beams'"):
        list(settings.run(["beams"], tiny=True))
