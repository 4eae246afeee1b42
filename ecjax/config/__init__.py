"""Settings: their declaration, their defaults and how users write them. Nothing here loads JAX."""
