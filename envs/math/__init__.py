"""Maths problems and their grading."""
