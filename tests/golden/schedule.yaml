sources:
  web: {path: data/web}
  few: {path: data/probes.jsonl}
mix: {weights: {web: 4, few: {0: 1, 5: 0, 9: 2}}, by: tokens}
transforms: [shuffle: 32, tokenize: {tokenizer: data/tokenizer, separator: <end_of_turn>}, pack: 48]
training: {num_steps: 12, global_batch_size: 8, lanes: 2}
