"""From a function to verified kernels. `pipeline` lists the passes in order."""
