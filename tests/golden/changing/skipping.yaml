include: sources.yaml
training: {num_steps: 30, global_batch_size: {0: 4, 10: 8}, skip: {5: 3, 20: 1}, lanes: 3, bookmarks: bookmarks}
