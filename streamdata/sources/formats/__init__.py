"""A file for each format. `detect` chooses among them."""
