"""Transforms that turn records into documents of token ids."""
