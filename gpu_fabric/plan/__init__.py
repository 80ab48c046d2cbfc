"""What a pool's declaration means for one node, resolved once for the manifests, the controller and the agent."""
