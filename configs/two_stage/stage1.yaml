# The first stage of a recipe on the bundled corpus: a budget in tokens, copies by quality, caps and a ramp.
edition: 2
sources:
  web:
    path: ../../examples/data/recipe/web/documents
    attach: {quality: ../../examples/data/recipe/web/quality}
    transforms:
      - filter: {min_chars: 20}
      - multiply: {by: quality.attributes.score, factors: {0: 0, 1: 0.5, 2: 1, 4: 3}}
  code:
    path: ../../examples/data/recipe/code.jsonl
  math:
    path: ../../examples/data/recipe/math.jsonl
mix:
  by: tokens
  weights:
    web: {0: 0.75, 100: 0.75, 200: 0.6}
    code: 0.2
    math: {0: 0.05, 100: 0.05, 200: 0.2}
  ramp: true
  max_passes: {code: 2, math: 4}
transforms:
  - shuffle
  - tokenize: bytes
  - pack: 64
training: {num_tokens: 102400, global_batch_size: 8, lanes: 2}
