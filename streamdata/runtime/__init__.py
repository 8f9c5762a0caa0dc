"""From a description to a batch: `program`, then `run`, `lanes`, `states` and `loading`."""
