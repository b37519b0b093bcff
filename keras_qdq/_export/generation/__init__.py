"""Files that generate text: for LiteRT and LiteRT-LM, and for onnxruntime-genai."""
