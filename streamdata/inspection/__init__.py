"""What the commands compute. Each result is made of plain JSON values; the command line only renders it."""
