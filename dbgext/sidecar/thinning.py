"""A series in bounded space: the latest items whole, and of the earlier ones ever fewer."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Thinning(Generic[Item]):
    """An earlier item stays if its number divides by a stride. So all ranks keep the same ones."""

    def __init__(self, recent: int, earlier: int, number_of: Callable[[Item], int]) -> None:
        self.recent: deque[Item] = deque()
        self.earlier: list[Item] = []
        self._most_recent, self._most_earlier, self._number_of = recent, earlier, number_of
        self._stride = 1

    def add(self, item: Item) -> None:
        self.recent.append(item)
        if len(self.recent) <= self._most_recent:
            return
        if self._number_of(oldest := self.recent.popleft()) % self._stride == 0:
            self.earlier.append(oldest)
        if len(self.earlier) > self._most_earlier:
            self._stride *= 2
            self.earlier = [each for each in self.earlier if self._number_of(each) % self._stride == 0]
            del self.earlier[self._most_earlier :]

    def items(self, most: int | None = None) -> list[Item]:
        items = [*self.earlier, *self.recent]
        if most is None or len(items) <= most:
            return items
        fewer = Thinning(most // 2, most - most // 2, self._number_of)
        for item in items:
            fewer.add(item)
        return fewer.items()
