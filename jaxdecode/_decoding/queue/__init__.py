"""The pieces of `generate_many`: its queue, when it refills, and what it tells the host."""
