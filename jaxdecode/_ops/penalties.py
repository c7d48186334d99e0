"""Not written yet."""

apply_penalties = NotImplemented
