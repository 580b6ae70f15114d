"""What the benchmarks share: rounds, servers, workloads, tables and results."""
