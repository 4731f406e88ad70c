"""Level 1: fuse ops into dispatches, split what exceeds a limit, and plan memory."""
