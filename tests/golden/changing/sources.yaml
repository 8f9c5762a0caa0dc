sources:
  web: {path: ../data/web, transforms: [filter: {min_chars: 25}, multiply: 1.5]}
  large: {path: ../data/large.jsonl.gz, transforms: [sample: 60]}
transforms: [shuffle: 24, tokenize: bytes, pack: 96]
