"""Transforms that decide which item comes when, and how often."""
