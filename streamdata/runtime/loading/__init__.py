"""Puts blocks back in order, and hands them out as batches."""
