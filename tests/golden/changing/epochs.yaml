include: sources.yaml
training: {epochs: 1.5, global_batch_size: 8, lanes: 3, bookmarks: bookmarks}
