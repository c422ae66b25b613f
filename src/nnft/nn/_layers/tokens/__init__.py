"""What sequence models add: embeddings of tokens and positions, and the limits of attention."""
