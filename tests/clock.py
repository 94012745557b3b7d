"""A made-up clock, on which waiting takes no time."""


class MadeUpClock:
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
