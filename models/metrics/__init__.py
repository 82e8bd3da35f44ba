"""Measures of generators and of sets of images."""
