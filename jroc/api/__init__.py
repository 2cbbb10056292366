"""What users call: the five estimators, the fit that they share, and test results."""
