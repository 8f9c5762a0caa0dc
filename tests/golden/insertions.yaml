# Token shards, with every kind of insertion.
seed: 7
sources:
  headed: {path: data/ids.npy, format: tokens, tokenizer: bytes}
  bare: {path: data/ids.bin, format: tokens, dtype: uint32, tokenizer: bytes}
transforms: [shuffle, pack: {length: 48, isolate: true}]
training: {num_steps: 12, global_batch_size: 8, lanes: 4, step_offset: 3}
experiments:
  experiments:
    - {name: anywhere, type: add-texts-from-file, file: data/probes.jsonl, repetitions: 2.5}
    - {name: between, type: add-texts-from-file, file: data/probes.jsonl, repetitions: 4, placement: boundary}
    - {name: crowded, type: add-texts-from-file, file: data/probes.jsonl, repetitions: 4,
       mode: random-range, start_step: 8, end_step: 9}
    - {name: pinned, type: add-tokens-from-file, file: data/pinned.jsonl, mode: explicit}
