"""What streamdata is compared with."""
