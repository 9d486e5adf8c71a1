"""What `predict` writes: result files, the journal and the summary."""
