"""What templates are made of: products, operands, epilogues and the base of every template."""
