# A schedule by documents, in padded rows, with an input that starts late.
sources:
  web: {path: ../data/web, transforms: [multiply: 1.5]}
  table: {path: data/notes.tsv, transforms: [take: 20]}
  few: {path: ../data/probes.jsonl}
mix: {weights: {web: 3, table: {0: 0, 6: 2}, few: {0: 1, 20: 0}}, by: documents}
transforms: [shuffle: 24, tokenize: bytes, pad: {length: 80, overflow: truncate}]
training: {num_steps: 70, global_batch_size: 8, lanes: 4, step_offset: 2}
