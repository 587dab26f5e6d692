"""What every other layer stands on. Nothing here imports an operator, a feed or a runner."""
