"""Five Pythons in, one instruction set out."""
