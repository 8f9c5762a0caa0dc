"""Insertion experiments: what to insert, where it goes, writing it into rows, and the ledger."""
