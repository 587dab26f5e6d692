"""Readers, which iterate over a Feed and save their position.

A FeedReader counts the consumed batches. It takes them from one BatchReader, chosen by the kind of data::

    IndexedReader, ListReader    data with indices: the offset is the whole position
    ZipReader                    a mapping of Feeds: one FeedReader for each
    ReplayReader                 data that can only be iterated: shards it, and resumes by reading up to the offset
        StreamReader             adds reading ahead, and resuming by the source's own state_dict
            IterableReader, DataLoaderReader, WorkerStreamReader    each opens one kind of stream
"""
