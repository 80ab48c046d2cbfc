"""The kubelet's gRPC APIs, and what they show of pods and of other publishers."""
