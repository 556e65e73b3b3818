"""The containers that live in memory, and their ties to torch."""
