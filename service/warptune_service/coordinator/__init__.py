"""Runs the searches, and cuts their proposals into batches for the workers."""
