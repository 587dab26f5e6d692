"""Indices, Worst and Watch on real processes, against one process."""

import pytest

from tests.data.test_indices import INDEXED, assert_are_the_samples, seen_around_a_resume
from tests.distributed.test_ranks import on_all

pytestmark = pytest.mark.timeout(150)


def test_each_rank_gets_the_indices_of_its_own_batch():
    def seen():
        return [seen_around_a_resume(make) for name, make in INDEXED.items() if "workers" not in name]

    first, second = on_all(seen)
    for own, other in zip(first, second):
        assert_are_the_samples(own)
        assert_are_the_samples([pair for pair in other if pair[0] is not None])
        # Where a pass has an odd number of batches, the second rank runs the first one's last batch as padding.
        assert all(batch.equal(lent) for (indices, batch), (_, lent) in zip(other, own) if indices is None)
