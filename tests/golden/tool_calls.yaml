sources:
  calls: {path: data/calls.jsonl}
transforms: [shuffle, tool_calls: {tokenizer: data/trm.model, tools: data/tools.json, max_seq_len: 48}]
