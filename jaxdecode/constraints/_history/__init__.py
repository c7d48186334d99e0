"""The last tokens of each row, and the masks of the constraints that read them."""
