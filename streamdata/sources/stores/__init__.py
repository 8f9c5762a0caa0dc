"""Where bytes come from: a file for each kind of storage."""
