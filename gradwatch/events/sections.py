"""The layout of a packed block: a header, then sections that can each be read alone."""

import enum
import struct

# Manifest id, steps, detail steps, variables, positions in the chain.
HEADER = struct.Struct("<IIIIH")
# Kind, position, bytes that follow.
SECTION = struct.Struct("<BHI")


class Kind(enum.IntEnum):
    """What a section holds. A reader passes over kinds that it does not know.

    "Squeezed" is byte-shuffled and then deflated. A position with no section of norms has the
    norms of the position before it. Bits are most significant first, padded to bytes. A factor
    leaves ABSENT as it is.
    """

    STEPS = 1  # squeezed STEP [steps]
    NORMS = 2  # plain float32 or float64 [steps, variables]; the length tells which
    COLUMN_FACTORS = 3  # squeezed float64 [variables]; 0 makes the column ABSENT
    ROW_FACTORS = 4  # a bit for each variable, then squeezed float64 [steps] for those set
    COLUMNS = 5  # a bit for each variable, then plain floats [steps, those set]
    GRADIENT_DETAILS = 6  # squeezed GRADIENT_DETAIL [detail steps, variables]
    SAME_DETAILS = 7  # uint16: the earlier position whose details these equal
    WEIGHT_DETAILS = 8  # squeezed WEIGHT_DETAIL [detail steps, variables]
