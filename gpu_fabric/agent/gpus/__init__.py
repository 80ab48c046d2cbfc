"""What the agent knows of each GPU over time: the `roster`, each one's `symptoms` and `holders`, and their `states`."""
