"""Builds candidates, checks them against a reference, and times them in isolation."""
