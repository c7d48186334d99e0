"""The log-probabilities and entropies of given tokens, with their gradients."""
