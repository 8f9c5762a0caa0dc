"""The Hugging Face Hub: its repositories as a store, and its data sets as lists of files."""
