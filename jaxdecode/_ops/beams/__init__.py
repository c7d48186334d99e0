"""Choosing beams, and moving a model's state with them."""
