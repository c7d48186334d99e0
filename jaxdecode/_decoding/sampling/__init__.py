"""The pieces of a `Sampler`: its settings, its state, choosing a token and committing it."""
