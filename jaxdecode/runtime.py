"""Masks and batch layout. In every mask, True means attend."""

from jaxdecode._ops.tile import broadcast_first_beam, scatter_beams, tile_beams

__all__ = ["broadcast_first_beam", "scatter_beams", "tile_beams"]
