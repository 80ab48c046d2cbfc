"""What the agent and the controller share as processes: logs, probes, metrics and a clean stop."""
