"""Not written yet."""

KVCache = NotImplemented
Tiled = NotImplemented
