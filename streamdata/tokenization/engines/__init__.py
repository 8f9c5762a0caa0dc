"""The libraries that do the tokenizing, each behind the interface in `base`."""
