"""The audit of every parameter, from a real forward and backward pass: a file for each fault."""
