"""Setting ranges, statistics and weights from data, with no training."""
