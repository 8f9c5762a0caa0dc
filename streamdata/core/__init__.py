"""What every stage stands on: chunks, the cursor protocol, keyed randomness and errors."""
