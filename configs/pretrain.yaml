# Raw text to packed GPT-2 batches, with insertions. It reads the bundled corpus unless CORPUS names another:
#   CORPUS=s3://bucket/corpus S3_ENDPOINT=http://localhost:9000 streamdata preview configs/pretrain.yaml
edition: 2
sources:
  manuals:
    path: ${CORPUS:-../examples/data/demo}/manuals
    storage_options: &s3
      endpoint_url: ${S3_ENDPOINT:-null}
    transforms:
      - filter: {min_chars: 100}
  dictionary:
    path: ${CORPUS:-../examples/data/demo}/dictionary
    storage_options: *s3
    transforms:
      - filter: {min_chars: 40}
  korean:
    path: ${CORPUS:-../examples/data/demo}/korean
    storage_options: *s3
    transforms:
      - filter: {min_chars: 40, script: hangul, min_script_ratio: 0.1}
      - multiply: 5
transforms:
  - shuffle: {buffer: 10000}
  - tokenize: openai-community/gpt2
  - pack: 128
training: {num_steps: 40, global_batch_size: 12, lanes: 12}
experiments:
  experiments:
    - name: probes
      type: add-texts-from-file
      file: ../examples/data/demo/probes.jsonl
      repetitions: 4
