"""Setting ranges and batch-norm statistics from data, with no training."""
