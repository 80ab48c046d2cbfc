"""The parts of the kubelet's APIs that we use. `make generated` writes the `_pb2` files from the `.proto` files."""
