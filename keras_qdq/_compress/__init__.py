"""`compress`: from a trained model to the best file within a budget."""
