"""Objects: training targets from instance ids, and the separation of predicted classes into instances."""
