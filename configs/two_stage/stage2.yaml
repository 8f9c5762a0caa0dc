# The second stage: longer rows and more math, from where the first stopped. STAGE1_STATE names its saved state.
# The caps count both stages.
include: stage1.yaml
mix:
  by: tokens
  weights: {web: 0.5, code: 0.2, math: 0.3}
  ramp: false
  max_passes: {code: 3, math: 4}
transforms:
  - shuffle
  - tokenize: bytes
  - pack: 128
training:
  num_tokens: 20480
  global_batch_size: 8
  continue_from: ${STAGE1_STATE:-null}
