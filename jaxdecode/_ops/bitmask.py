"""Not written yet."""

apply_bitmask = NotImplemented
pack_bitmask = NotImplemented
unpack_bitmask = NotImplemented
