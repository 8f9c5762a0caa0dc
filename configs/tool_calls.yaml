# Conversations to samples for a tool-calling classifier. It runs offline, on the bundled files:
#   streamdata preview configs/tool_calls.yaml
#   streamdata stats configs/tool_calls.yaml
edition: 2
sources:
  help_desk:
    path: ../examples/data/tool_calls/train.jsonl      # or s3://..., hf://datasets/...
transforms:
  - shuffle: {buffer: 1000}
  - tool_calls:
      tokenizer: ../examples/data/tool_calls/trm.model # from `streamdata train-tokenizer`
      tools: ../examples/data/tool_calls/tools.json    # or a list of names
      max_seq_len: 128
