"""From a pattern to an automaton over characters, and from that to one over bytes."""
