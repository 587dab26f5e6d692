"""What several processes add to a run."""
