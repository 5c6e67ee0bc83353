"""What `fit` is made of: the free parameters, the objective, and the search."""
