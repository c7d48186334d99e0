"""Guessing a row's next tokens."""
