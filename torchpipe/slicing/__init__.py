"""``Epoch(..., micro_batch=...)``: a Step that runs on slices of its batch, and gives the whole batch's output."""
