"""How much a reader takes on trust. Each limit is far above what real training writes."""

MAX_RECORD_BYTES = 256 << 20
MAX_DOCUMENT_BYTES = 64 << 20
MAX_DOCUMENT_NESTING = 32
MAX_VARIABLES = 100_000
MAX_VARIABLE_SIZE = 1 << 48
MAX_STAGES = 1000
MAX_CELLS_IN_BLOCK = 1 << 20
MAX_STEPS_IN_BLOCK = 1 << 16
MAX_FOLDER_DEPTH = 32
