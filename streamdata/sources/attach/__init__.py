"""`source(attach=)`: files that hold a row for each record of the source's files."""
