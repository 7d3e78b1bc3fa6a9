"""The one way from a job or a run to a model on its device."""
