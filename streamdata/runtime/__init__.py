"""Running a description: lanes, ranks, the loader and its state."""
