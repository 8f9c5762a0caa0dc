"""Runs a program in lanes, on threads or in workers, and cuts their rows into blocks for a rank."""
