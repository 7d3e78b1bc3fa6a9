"""`sweep`: trials that take turns on one loaded model."""
