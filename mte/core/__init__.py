"""What the parts agree on: the seams' types, errors, randomness and the few collectives."""
