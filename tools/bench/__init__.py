"""What tools/benchmark, tools/gpu-check and tools/demo share."""
