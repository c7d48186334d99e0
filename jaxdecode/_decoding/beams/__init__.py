"""The pieces of a `BeamSearch`: its state, its tree of beams, and how it ranks them."""
