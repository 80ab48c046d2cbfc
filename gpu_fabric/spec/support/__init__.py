"""The support table: what upstream software can run. docs/reference/support-table.md is made from it."""
