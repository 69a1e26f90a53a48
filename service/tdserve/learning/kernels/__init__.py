"""What compiled code is made of: how it is compiled, and how it reads a batch."""
