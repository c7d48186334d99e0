"""Oracles, models and helpers that the tests share."""
