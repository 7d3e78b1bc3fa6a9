"""What people read: the terminal, the plan, report.html, the model card, trackers and `doctor`."""
