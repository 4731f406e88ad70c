"""The kernel IR, and what inspects it: a printer, an interpreter and statistics."""
