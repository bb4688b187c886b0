"""The two models, at their real size and at one that a CPU can try."""

from typing import NamedTuple


class GPT2(NamedTuple):
    layers: int = 12
    width: int = 768
    heads: int = 12
    words: int = 50_257
    length: int = 1024
    batch: int = 8


class ResNet(NamedTuple):
    # The bottleneck blocks of each stage.
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    classes: int = 1000
    pixels: int = 224
    batch: int = 128

    def bottlenecks(self) -> list[tuple[int, int, int]]:
        """Each one's incoming channels, inner channels and stride. Four times the inner go out."""
        found, channels = [], self.width
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                found.append((channels, self.width << stage, 2 if stage and not block else 1))
                channels = 4 * self.width << stage
        return found


SMALL = {GPT2: GPT2(1, 32, 2, 100, 16, 2), ResNet: ResNet((1,), 4, 10, 16, 4)}
