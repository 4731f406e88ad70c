"""Devices of other machines, behind the standard input and output of spv-agent (c/agent)."""
