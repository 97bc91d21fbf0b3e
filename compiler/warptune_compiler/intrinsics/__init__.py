"""Hardware instructions, one module per feature."""
