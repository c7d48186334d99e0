"""Not written yet."""

BeamSearch = NotImplemented
BeamState = NotImplemented
FinishReason = NotImplemented
Generation = NotImplemented
Sampler = NotImplemented
SamplerState = NotImplemented
generate = NotImplemented
