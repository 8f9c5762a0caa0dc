"""Finding files, reading them through a bad network, and sharing them out among lanes."""
