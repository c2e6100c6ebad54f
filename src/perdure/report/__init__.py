"""Comparing runs: statistics, tables, the HTML report and the live dashboard."""
