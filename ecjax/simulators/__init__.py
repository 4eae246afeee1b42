"""Building and stepping Gymnasium environments. It loads no JAX, so that workers stay light."""
