"""Reads and decodes images outside the training process, so that its GIL does not limit the loader.

    training process (client.py)   asks for a micro-batch, and names a free slot of a ring in shared memory
    reading process (server.py)    reads its rows from Parquet, and hands the stored bytes to an idle decoder
    decoding process (server.py)   writes the pixels into the slot

Only sample numbers and labels pass through the training process. Each process dies with the one that started it.
"""
