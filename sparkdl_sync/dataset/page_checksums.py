"""pyarrow's options for Parquet's page checksums. Petastorm's pyarrow, 14, has none, and goes without."""

import pyarrow as pa

_KNOWN = int(pa.__version__.partition(".")[0]) >= 15
WRITE = {"write_page_checksum": True} if _KNOWN else {}
VERIFY = {"page_checksum_verification": True} if _KNOWN else {}
