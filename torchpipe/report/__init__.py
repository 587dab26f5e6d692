"""What a run shows and records: its History, plots and progress displays."""
