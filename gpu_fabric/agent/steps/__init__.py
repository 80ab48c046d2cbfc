"""The agent's steps, one to a file. `agent.node` lists them in order."""
