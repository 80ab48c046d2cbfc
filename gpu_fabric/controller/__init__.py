"""One per cluster: assigns nodes to pools, paces changes and sums up status."""
