"""Running a policy in an environment, to record or to score it."""
