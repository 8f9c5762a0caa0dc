"""Adapters for training frameworks, imported on first use."""
