"""A launch configuration as plain data, the loop nest that it stands for, and its verifier."""
