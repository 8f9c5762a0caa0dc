"""Stored figures, the targets that they are held to, and their tables and chart."""
