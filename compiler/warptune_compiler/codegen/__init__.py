"""Source text from verified kernels."""
