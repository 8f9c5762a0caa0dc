"""Transforms that choose or change records, before tokenizing."""
