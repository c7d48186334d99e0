"""Choosing tokens from logits, and adjusting logits first."""
