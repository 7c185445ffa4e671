"""What is gathered as an out-of-memory error passes."""
