"""The suffixes of typed tables, apart from their readers, which are slow to import."""

PARQUET = (".parquet", ".pq")
WORKBOOK = (".xlsx", ".xlsm")
