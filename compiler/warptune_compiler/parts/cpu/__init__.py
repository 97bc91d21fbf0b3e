"""What the CPU's templates are made of: vectors, instructions, operands and the micro-kernel."""
