# Best fit of text that is split, for more than one window and pass.
sources:
  web: {path: ../data/web}
transforms: [shuffle, tokenize: bytes, pack: {length: 24, strategy: best_fit}]
training: {num_steps: 150, global_batch_size: 8, lanes: 2}
