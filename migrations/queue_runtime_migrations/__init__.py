"""The Alembic environment and revisions of the broker's schema."""

VERSION_TABLE = "qrt_version"
"""Not Alembic's default, which may belong to an application in the same database."""

REVISIONS = ("0001", "0002")
"""Oldest first. Listed here so that opening a current database need not import Alembic."""
