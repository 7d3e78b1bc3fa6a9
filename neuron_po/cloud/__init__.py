"""A job as a request to Kubernetes or SageMaker, and the programs that run it there."""
