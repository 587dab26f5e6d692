"""What a run shows and records: its History, its progress and its loggers."""
