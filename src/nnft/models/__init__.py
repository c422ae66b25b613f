"""Diagnosis and repair of a model's initialisation."""
