"""The compilers that turn source text into machine code."""
