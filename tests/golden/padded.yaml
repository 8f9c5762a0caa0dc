sources:
  chats: {path: data/chats.jsonl}
transforms: [chat: data/tokenizer, shuffle: 16, pad: {length: 64, overflow: truncate}]
