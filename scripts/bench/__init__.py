"""Side-by-side benchmarks. docs/benchmarks.md has their figures."""
