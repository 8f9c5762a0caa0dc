"""Which files of a folder are its data: by its card, its splits, its table log, and its formats."""
