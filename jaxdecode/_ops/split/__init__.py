"""Sampling and scoring where each device holds a part of the vocabulary."""
