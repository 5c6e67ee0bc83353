"""Priors: each is the linear algebra of one structure, and knows no factor."""
