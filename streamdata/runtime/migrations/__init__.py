"""Reads the states that earlier releases stored."""
