"""Not written yet."""

decay_top_p = NotImplemented
