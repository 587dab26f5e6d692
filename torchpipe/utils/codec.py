"""Re-exports from ``state_dicts.py``."""

from torchpipe.utils.state_dicts import TAG, decode, encode, named_tuple, storable_part

__all__ = ["TAG", "decode", "encode", "named_tuple", "storable_part"]
