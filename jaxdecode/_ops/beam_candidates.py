"""Not written yet."""

BeamCandidates = NotImplemented
beam_candidates = NotImplemented
