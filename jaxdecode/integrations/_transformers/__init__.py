"""Transformers' generation config as a strategy. Transformers itself is never imported."""
