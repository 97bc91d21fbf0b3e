"""Checks the passes' result. It shares no analysis with them."""
