"""Random programs over random groups, with one injected fault or none. Each seed is one job."""

import random

import pytest

from tests.draws import draws
from tests.simulation import Call, Run, in_step, judge

SEEDS = range(draws(40))


class Scenario:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        world = list(range(rng.randint(3, 10)))
        self.groups = [
            world,
            *(sorted(rng.sample(world, rng.randint(2, len(world)))) for _ in range(rng.randint(1, 5))),
        ]
        self.backend = rng.choice(["nccl", "nccl", "gloo"])
        steps = [(Call(number, "all_reduce"), None) for number in range(len(self.groups))]
        for _ in range(rng.randint(5, 30)):
            group = rng.randrange(len(self.groups))
            if self.backend == "nccl" and rng.random() < 0.25:
                sender, receiver = rng.sample(self.groups[group], 2)
                steps.append((Call(group, "send", peer=receiver), sender))
            else:
                steps.append((Call(group, rng.choice(["all_reduce", "reduce_scatter"]), rng.choice([8, 64])), None))
        self.programs = in_step(self.groups, [*steps, (Call(0, "barrier"), None)])
        self.rank = rng.choice(world)
        self.program = self.programs[self.rank]
        self._warm_up = sum(self.rank in members for members in self.groups)

    def choose_call(self, fits=lambda call: True):
        indices = [index for index, call in enumerate(self.program) if index >= self._warm_up and fits(call)]
        return self.random.choice(indices) if indices else None

    def dumps(self, run):
        if self.backend == "gloo":
            return run.dumps(backend="gloo")
        ahead = self.random.choice([0, 3, 50])
        return run.dumps(ahead, ring=ahead + self.random.choice([2, 2000]), only_active=self.random.random() < 0.3)

    def run(self, **options):
        return Run(self.groups, self.programs, **options)


def answer(judgement):
    return judgement.state, judgement.culprits, judgement.cause


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_found_where_nothing_was_injected(seed):
    scenario = Scenario(seed)
    judgement = judge(scenario.dumps(scenario.run()))
    assert (judgement.state, judgement.findings) == ("healthy", [])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rank_that_stops_is_absent(seed):
    scenario = Scenario(seed)
    del scenario.program[scenario.choose_call() :]
    judgement = judge(scenario.dumps(scenario.run()))
    assert answer(judgement) == ("hung", [scenario.rank], "absent")
    assert len(judgement.findings) == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_a_changed_call_is_a_mismatch(seed):
    scenario = Scenario(seed)
    index = scenario.choose_call(lambda call: call.peer is None)
    call = scenario.program[index]
    changes = [{"op": "broadcast"}] + [{"size": 3}, {"dtype": "Half"}] * (call.op != "barrier")
    scenario.program[index] = call._replace(**scenario.random.choice(changes))
    members = scenario.groups[call.group]
    culprits = members if len(members) == 2 else [scenario.rank]
    assert answer(judge(scenario.dumps(scenario.run()))) == ("hung", culprits, "mismatch")


@pytest.mark.parametrize("seed", SEEDS)
def test_two_swapped_calls_blame_the_cycle_alone(seed):
    scenario = Scenario(seed)
    swapper = scenario.random.choice(scenario.groups[1])
    program = scenario.programs[swapper]
    swappable = [i for i in range(len(program) - 1) if program[i].group != program[i + 1].group]
    index = scenario.random.choice(swappable[len(swappable) // 2 :])
    program[index : index + 2] = program[index + 1], program[index]
    run = scenario.run()

    def reach(rank):
        found = set(run.awaited_by(rank))
        for _ in scenario.programs:
            found |= {further for each in found for further in run.awaited_by(each)}
        return found

    on_cycles = [rank for rank in scenario.programs if rank in reach(rank)]
    judgement = judge(scenario.dumps(run))
    if scenario.backend == "gloo" and judgement.state == "unknown":
        assert judgement.culprits == []  # Its dumps do not tell of a member that never used the group.
    else:
        others = [set(run.awaited_by(rank)) for rank in on_cycles if rank != swapper]
        is_outvoted = len(others) > 1 and all(awaited == {swapper} for awaited in others)
        culprits = [swapper] if is_outvoted else on_cycles
        assert answer(judgement) == (("hung", culprits, "deadlock") if on_cycles else ("healthy", [], None))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_dead_device_is_found_behind_those_that_wait_for_it(seed):
    scenario = Scenario(seed)
    scenario.backend = "nccl"
    run = scenario.run(dead_device=(scenario.rank, scenario.choose_call(lambda call: call.peer is None)))
    assert answer(judge(run.dumps(ahead=scenario.random.choice([0, 3, 50])))) == ("hung", [scenario.rank], "device")


def test_a_fault_in_each_of_many_groups_names_all_and_explains_some():
    groups = [list(range(90)), *([first, first + 1, first + 2] for first in range(0, 90, 3))]
    programs = {rank: [Call(1 + rank // 3, "all_reduce", 8 if rank % 3 else 4)] for rank in groups[0]}
    judgement = judge(Run(groups, programs).dumps())
    assert answer(judgement) == ("hung", list(range(0, 90, 3)), "mismatch")
    assert judgement.findings[-1].summary == "18 more with the cause `mismatch`, on ranks 36,39,…,87"


@pytest.mark.parametrize("seed", SEEDS)
def test_lost_dumps_never_put_the_blame_on_another_rank(seed):
    scenario = Scenario(seed)
    del scenario.program[scenario.choose_call() :]
    dumps = scenario.dumps(scenario.run())
    # Nothing in gloo's dumps shows that there was a rank above the highest one.
    losable = sorted(dumps)[: -1 if scenario.backend == "gloo" else None]
    for rank in scenario.random.sample(losable, scenario.random.randint(1, 2)):
        del dumps[rank]
    assert set(judge(dumps).culprits) <= {scenario.rank}
