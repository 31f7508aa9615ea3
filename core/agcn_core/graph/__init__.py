"""The graph's schema, its in-memory form, and its stored records."""
