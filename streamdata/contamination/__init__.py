"""Finds the items of benchmarks in text, for `decontaminate` and `overlap`."""
