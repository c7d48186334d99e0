"""Builds a constraint's tables on the host: NumPy in and out, and never a tracer."""
