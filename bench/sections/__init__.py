"""One file for each block of figures in docs/performance.md."""
