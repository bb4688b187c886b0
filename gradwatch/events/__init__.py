"""The file format: record framing, the manifest, blocks, the writer and the reader."""
