"""A Reader is a position in a Feed. It is put together from a Source, a Deal among ranks, and a way to read ahead."""
