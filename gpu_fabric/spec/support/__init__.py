"""The support table: what upstream software can run. docs/support-table.md is made from it."""
