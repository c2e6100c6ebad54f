"""Which one is better: statistics, tables, the report's page, and the live dashboard."""
