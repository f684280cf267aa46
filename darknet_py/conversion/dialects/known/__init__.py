"""A module for each family of dialects."""
