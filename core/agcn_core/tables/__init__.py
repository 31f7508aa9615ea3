"""Readers and writers of users' tables: edge, node and pairs files, and dataframes."""
