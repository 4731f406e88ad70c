"""A differential fuzzer: random programs under random legal schedules."""
