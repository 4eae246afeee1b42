"""A sweep's folder: its manifest, metrics, checkpoints and lock."""
