"""A position as a stored state."""
