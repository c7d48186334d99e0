"""What every part of the package shares, and that knows no operation."""
