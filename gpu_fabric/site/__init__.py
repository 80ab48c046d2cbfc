"""Taking stock of a site: the hardware that a cluster has, and all that a bug report needs."""
