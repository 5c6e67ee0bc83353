"""Linear models whose `q` keeps only some of the correlations between the weights."""
