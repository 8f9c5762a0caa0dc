# Every record stage, in a finite stream with nested mixes.
sources:
  web:
    path: data/web
    transforms:
      - filter: golden_functions:not_a_seventh
      - filter: {min_chars: 25, script: latin, min_script_ratio: 0.4}
      - holdout: 0.1
      - format: {one_of: [{template: "{{ text }}", weight: 3}, {template: "#{{ id }} {{ text }}"}]}
      - multiply: 1.5
  books:
    path: data/books.zip
    records: paragraphs
    transforms: [map: "golden_functions:shout", flat_map: "golden_functions:halves"]
  first:
    sources:
      a: {path: data/web, transforms: [sample: 20]}
      b: {path: data/web, transforms: [take: 9]}
    mix: {weights: {a: 1, b: 1}, by: documents}
  all:
    sources:
      a: {path: data/web/0.jsonl}
      b: {path: data/web/1.jsonl, transforms: [shuffle: 4]}
    mix: {weights: {a: 1, b: 2}, by: tokens, until: all_exhausted}
transforms: [shuffle: 64, tokenize: bytes, pack: 48]
