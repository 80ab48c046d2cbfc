"""Our device plugin: the front end of `claims` that speaks the kubelet's device plugin API."""
