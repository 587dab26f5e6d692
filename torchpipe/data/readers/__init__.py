"""Readers, which iterate over a Feed and save their position. Each one's state nests in that of the reader around it.

A FeedReader counts the consumed batches. It takes them from one BatchReader, chosen by the kind of data::

    FeedReader
        IndexedReader, ListReader    data with indices: the offset is the whole position
        ZipReader                    a mapping of Feeds: one FeedReader for each
        StreamReader                 data that can only be iterated: queues the batches that were read ahead
            StatefulStream           resumes with the source's own state_dict, if it has one
                ReplayStream         resumes by restoring the RNG state and reading up to the offset
                    ShardedStream    keeps this rank's batches
                        StreamSource opens an iterable, a DataLoader, or a stream in worker processes
"""
