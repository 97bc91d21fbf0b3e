"""What the checks and the timer need of each kind of device."""
