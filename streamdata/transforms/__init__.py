"""A file for each transform: its options model beside its stage."""
