"""`e2e/clients.rs` starts the servers, and names them in PostgreSQL's variables and two of ours."""

import psycopg
import pytest


@pytest.fixture
def db():
    """A connection that commits each statement. The test's tables and views go with it."""
    with psycopg.connect(autocommit=True) as connection:
        yield connection
        listing = "SELECT table_name, table_type FROM information_schema.tables"
        for name, kind in connection.execute(f"{listing} WHERE table_schema = 'public'").fetchall():
            connection.execute(f'DROP {kind.split()[-1]} "{name}"')
