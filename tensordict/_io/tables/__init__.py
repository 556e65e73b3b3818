"""CSV, JSON and Parquet files."""
