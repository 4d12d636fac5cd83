# The head of distilbert/distilbert-base-uncased-finetuned-sst-2-english, whose folder is `model`.
# Each entry takes the weight and the bias that have its name.
layers:
  pre_classifier:
    file: model
    epilogue: relu(y)
  classifier:
    file: model
