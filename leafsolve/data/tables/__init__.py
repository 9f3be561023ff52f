"""Reads tables from delimited text, spreadsheets, Parquet and data frames, and infers their column formats."""
