"""Proposes schedules and learns from their times. It does no I/O and knows no operator."""
