"""What a constraint computes on the host at each step."""
