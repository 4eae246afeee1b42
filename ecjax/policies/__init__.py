"""Saved policies: loading, exporting, evaluating and filming them."""
