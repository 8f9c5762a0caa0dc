sources:
  a: {path: ../data/web/4.jsonl}
  b: {path: ../data/web/3.jsonl, transforms: [sample: 30]}
mix: {weights: {a: 1, b: {0: 4, 10: 1}}, by: documents, max_passes: {a: 1}, ramp: true}
transforms: [shuffle, tokenize: bytes, pack: 96]
training: {num_tokens: 8000, global_batch_size: 4, lanes: 2}
experiments:
  - {type: add-texts-from-file, file: ../data/probes.jsonl, repetitions: 2}
