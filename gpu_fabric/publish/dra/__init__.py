"""Our DRA driver: the front end of `claims` that speaks the kubelet's DRA API, and keeps the node's ResourceSlice."""
