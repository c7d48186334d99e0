"""Masks and batch layout. In every mask, True means attend."""

from jaxdecode._ops.batch.layout import layout_packed_prompts, layout_prompts, offsets_from_lengths
from jaxdecode._ops.batch.masks import attention_mask, extend_attention_mask, token_mask
from jaxdecode._ops.batch.transposed import read_transposed, write_transposed
from jaxdecode._ops.beams.tile import broadcast_first_beam, scatter_beams, tile_beams

__all__ = [
    "attention_mask",
    "broadcast_first_beam",
    "extend_attention_mask",
    "layout_packed_prompts",
    "layout_prompts",
    "offsets_from_lengths",
    "read_transposed",
    "scatter_beams",
    "tile_beams",
    "token_mask",
    "write_transposed",
]
