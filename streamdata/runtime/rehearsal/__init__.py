"""Runs lanes without a model, to count their rows and to keep their places."""
