"""Mixed jobs under faults. See __main__.py."""
