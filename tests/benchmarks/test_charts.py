"""Each suite that has a chart gets one."""

import pytest


def test_charts_are_drawn_for_the_suites_that_ran(tmp_path):
    pytest.importorskip("matplotlib")
    from benchmarks import charts

    rows = [
        {"op": op, "case": "1B", "contender": contender, "us": 2.0, "tokens_per_s": 3.0}
        for op in ("rollouts", "attention, size 64", "Engine")
        for contender in ("cuda", "peer")
    ]
    charts.draw(rows, "a card", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["attention.png", "rollouts.png"]
    (empty := tmp_path / "other").mkdir()
    charts.draw([row | {"op": "attention_mask"} for row in rows], "a card", empty)
    assert not list(empty.iterdir())
