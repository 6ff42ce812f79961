"""Using trained weights: eval, predict, search, embed and the Predictor."""
