"""Compiles the stages that the user wrote into the program that runs."""
