"""The `deep-ep` command line, and the benchmarking, reporting and diagnosis behind it."""
