"""A/B experiments: the assignment of users to buckets, and the statistics of the results."""
