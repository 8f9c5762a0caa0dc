sources:
  a: {path: ../data/web/4.jsonl}
  b: {path: ../data/web/3.jsonl, transforms: [sample: 30]}
mix: {weights: {a: 1, b: 4}, by: documents}
transforms: [shuffle, tokenize: bytes, pack: 96]
training: {epochs: 2, global_batch_size: 4, lanes: 2}
experiments:
  - {type: add-texts-from-file, file: ../data/probes.jsonl, repetitions: 2}
