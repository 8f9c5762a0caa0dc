"""What an earlier run has left of a source."""
