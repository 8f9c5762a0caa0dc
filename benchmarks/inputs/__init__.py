"""What the cases read: the corpus, data made from it, and S3 on loopback."""
