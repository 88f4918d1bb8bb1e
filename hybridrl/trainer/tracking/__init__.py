"""What a run tells trackers, and what it keeps of its responses."""
