"""Stored figures, the tables and the chart that are written from them, and the targets that they are held to."""
