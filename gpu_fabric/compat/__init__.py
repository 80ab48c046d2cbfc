"""What the first release offered under names that have since changed. No other code of ours uses this package."""
