"""The step, the loop, the evidence and its derivatives, for any factor, prior and schedule."""
