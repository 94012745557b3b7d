"""Tensor × expert × data × pipeline parallelism, with two faults and a part that the hang has not reached.

The replicas that share their experts are a block. In the last step, the first block is sound, the second has a rank
that never gets its batch, the third one that makes a wrong call, and the last tenth of the blocks still evaluate.
"""

from typing import NamedTuple

SOUND, ABSENT, MISMATCHED, EVALUATING = range(4)
STEPS, MICROBATCHES = 8, 4


class Op(NamedTuple):
    group: str
    name: str
    towards: int = 0  # Of a transfer: the next stage, or the one before.


class Layout(NamedTuple):
    tp: int
    ep: int
    blocks: int
    pp: int

    @property
    def size(self):
        return self.stage_size * self.pp

    @property
    def stage_size(self):
        return self.tp * self.ep * self.blocks

    @property
    def absent(self):
        return self.rank_at(self.pp // 2, ABSENT, self.ep - 1, 1)

    @property
    def mismatched(self):
        return self.rank_at(self.pp // 4, MISMATCHED, 0, self.tp - 1)

    def rank_at(self, stage, block, expert, lane):
        return ((stage * self.blocks + block) * self.ep + expert) * self.tp + lane

    def place_of(self, rank):
        """Its stage, block, expert and lane."""
        stage, within = divmod(rank, self.stage_size)
        return stage, within // (self.tp * self.ep), within // self.tp % self.ep, rank % self.tp

    def fate_of(self, block):
        if block >= self.blocks - max(self.blocks // 10, 1):
            return EVALUATING
        return block if block in (ABSENT, MISMATCHED) else SOUND

    def groups_of(self, rank):
        """By description, the members of each."""
        stage, block, expert, lane = self.place_of(rank)

        def line(first, count, stride):
            return range(first, first + count * stride, stride)

        return {
            "default_pg": range(self.size),
            "tp": line(rank - lane, self.tp, 1),
            "ep": line(rank - expert * self.tp, self.ep, self.tp),
            "dp": line(self.rank_at(stage, 0, 0, lane), self.ep * self.blocks, self.tp),
            "pp": line(self.rank_at(0, block, expert, lane), self.pp, self.stage_size),
        }

    def step(self, stage):
        """Stages differ in their numbers of layers and buckets. At its end, the host reads the loss."""
        layers = [Op("tp", "all_reduce"), Op("ep", "all_to_all")] * (1 + stage % 3)

        def a_pass(source, target):
            has_source, has_target = (0 <= stage + towards < self.pp for towards in (source, target))
            return [Op("pp", "recv", source)] * has_source + layers + [Op("pp", "send", target)] * has_target

        reductions = [Op("dp", "all_reduce")] * (1 + stage % 2) + [Op("default_pg", "all_reduce")]
        return a_pass(-1, 1) * MICROBATCHES + a_pass(1, -1) * MICROBATCHES + reductions

    def last_step(self, rank):
        """What the rank issues of it."""
        stage, block, _, _ = self.place_of(rank)
        ops = self.step(stage)
        faulty = [index for index, op in enumerate(ops) if op.group == "tp"][1 + stage % 3]  # Of the second microbatch.
        if rank == self.absent:
            del ops[faulty:]
        elif rank == self.mismatched:
            ops[faulty] = Op("tp", "broadcast")
        return [] if self.fate_of(block) == EVALUATING else ops


SMALLEST = Layout(tp=2, ep=2, blocks=4, pp=2)


def of_about(size):
    """At least this many ranks."""
    return Layout(tp=8, ep=8, blocks=max(-(-size // 1024), 4), pp=16)
