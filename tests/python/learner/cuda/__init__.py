"""Batches on a GPU, and workers placed on GPUs."""
