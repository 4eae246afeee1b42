"""Tables and pictures. Everything here reads a sweep's folder and nothing else."""
