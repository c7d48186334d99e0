"""Not written yet."""

reorder_beams = NotImplemented
