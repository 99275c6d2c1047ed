"""Other software's file formats: tensor files, ONNX and StableHLO."""
