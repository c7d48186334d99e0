"""What runs the tables of `Regex`, `JsonSchema` and `Each`: two kernels, and their twins."""
