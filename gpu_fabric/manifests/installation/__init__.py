"""The objects that a cluster has once: definitions, access rules, the agent and the controller."""
