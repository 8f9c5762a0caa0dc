"""Text to ids: one interface, its backends, and the masks of conversations."""
