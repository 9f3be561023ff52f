"""Dates and times as text: their syntax, field order, zones and output. `tables/dates.py` applies them to a column."""
