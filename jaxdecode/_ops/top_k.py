"""Not written yet."""

top_k = NotImplemented
