"""`continue_from`: which records earlier runs have used, and so what is left for this one."""
