"""Feeds, which turn data into batches, and the data sets and batch operators that go with them."""

from torchpipe.data.feed import Feed
from torchpipe.data.seeding import rng

__all__ = ["Feed", "rng"]
