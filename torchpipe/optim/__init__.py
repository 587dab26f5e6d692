"""The operators of an update: backward, clipping, the optimizer step, schedules and EMA."""
