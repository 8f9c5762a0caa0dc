# Files of several units, and one whose unpacked size is estimated.
sources:
  plain: {path: "${LARGE}"}
  packed: {path: data/large.jsonl.gz}
  sampled: {path: "${LARGE}", transforms: [sample: 3000]}
transforms: [shuffle, tokenize: bytes, pack: 2048]
training: {num_steps: 200, global_batch_size: 8}
