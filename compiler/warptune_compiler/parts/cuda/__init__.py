"""What the CUDA templates are made of."""
