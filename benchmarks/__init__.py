"""Speed and convergence. docs/performance.md gives the method."""
