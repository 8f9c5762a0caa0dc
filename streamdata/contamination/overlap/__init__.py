"""`overlap`: which records match which items of a benchmark, and when the run trains on them."""
