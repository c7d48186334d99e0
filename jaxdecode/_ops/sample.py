"""Not written yet."""

Sample = NotImplemented
filter_logits = NotImplemented
sample = NotImplemented
