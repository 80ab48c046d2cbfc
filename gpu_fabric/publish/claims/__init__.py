"""Who holds which GPU, and the partitions and CDI files that go with that. It knows no kubelet protocol."""
