"""Not written yet."""

softmax = NotImplemented
