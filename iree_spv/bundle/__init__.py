"""A compiled program as data: in memory, on disk and as a C header."""
