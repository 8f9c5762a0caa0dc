"""Sources that the user's own code reads: a generator, an object with indices, or a reader of files."""
