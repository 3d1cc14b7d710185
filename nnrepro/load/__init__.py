"""Turns the user's files into a model with its inputs."""
