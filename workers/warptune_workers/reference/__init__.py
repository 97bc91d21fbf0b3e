"""Random inputs for a workload, and the float64 results that its operator gives for them."""
