"""Search launch configurations on a device, and keep the winners in a configuration file."""
