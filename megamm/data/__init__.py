"""From files to micro-batches: rows -> Sample -> EncodedSample -> packs -> Batch."""
