"""Every example and stack file works by the table, or names what it needs."""

import pytest

from gpu_fabric.spec.support import table
from gpu_fabric.spec.support.setup import setup_of
from tests.support.shipped import FILES, cluster_of


@pytest.mark.parametrize("name", FILES)
def test_it_passes_the_table_and_names_what_it_needs(name):
    text = "".join(path.read_text() for path in FILES[name])
    for pool in cluster_of(name).pools:
        assert list(table.warnings(pool)) == []
        assert [row.need for row in table.rows_of(setup_of(pool)) if row.need not in text] == []
