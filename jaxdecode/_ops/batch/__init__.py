"""Masks, and the layout of a batch's prompts."""
