"""`compress`: finds the best quantized version of a trained model within a budget."""
