"""Transforms that turn documents into rows of one length."""
