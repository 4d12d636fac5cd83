# What every replica serves. /weights is the volume claim fuseline-weights.
layers:
  example:
    file: /weights/example.safetensors
    epilogue: relu(y) / 2
